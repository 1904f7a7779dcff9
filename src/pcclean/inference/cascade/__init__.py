"""Denoise coarse to fine, and run the finer networks only where there is shape left to recover."""
