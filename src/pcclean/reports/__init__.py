"""Render metrics as a terminal table, JSON, CSV or HTML, and clouds as PNG images."""
