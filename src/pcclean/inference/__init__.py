"""Process one in-memory tile."""
