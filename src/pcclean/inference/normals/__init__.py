"""Update, estimate and orient normals."""
