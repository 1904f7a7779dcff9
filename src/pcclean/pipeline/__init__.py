"""Run a model over the tiles of a cloud and assemble the result."""
