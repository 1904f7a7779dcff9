"""The PD-Refiner and OUNet models, their presets and the weights file format."""
