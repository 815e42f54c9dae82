"""Converts serialized records to columns and back."""
