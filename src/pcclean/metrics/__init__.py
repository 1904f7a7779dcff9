"""Compute metrics: statistics of one cloud, and distances to a reference cloud or mesh."""
