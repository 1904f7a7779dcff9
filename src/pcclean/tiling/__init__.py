"""Partition a cloud into tiles with halos."""
