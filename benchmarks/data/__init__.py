"""Benchmark datasets and their generators."""
