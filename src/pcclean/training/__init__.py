"""Training data, losses, the optimizer and the training loop."""
