"""OUNet."""
