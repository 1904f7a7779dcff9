"""PD-Refiner."""
