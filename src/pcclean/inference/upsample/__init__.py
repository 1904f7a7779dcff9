"""Upsample one tile with OUNet."""
