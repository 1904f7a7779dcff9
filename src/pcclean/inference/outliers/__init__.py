"""Score outliers from geometry and sensor data. No module here imports torch."""
