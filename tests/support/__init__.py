"""Shared test helpers. They build records and files without tfrecast's kernels, as oracles."""
