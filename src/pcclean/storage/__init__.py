"""Keep data on disk."""
