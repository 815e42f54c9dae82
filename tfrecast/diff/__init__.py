"""Compares two datasets as multisets of rows, and reports their differences."""
