"""Writes shards and commits them to the output directory and its meta directory."""
