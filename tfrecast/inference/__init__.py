"""Schema inference from records and dataset metadata."""
