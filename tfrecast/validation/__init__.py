"""Read metrics, rejected records, statistics and dataset-level checks."""
