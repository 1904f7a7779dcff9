"""Select points and transfer per-point fields."""
