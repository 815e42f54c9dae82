"""Row operations and partitioners, applied between reading and writing."""
