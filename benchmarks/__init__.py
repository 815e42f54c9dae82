"""Times tfrecast against its peers. The entry point is `benchmarks.run`."""
