"""Local and object storage. Paths are literal: they are never expanded as glob patterns."""
