"""Array geometry: kNN search, ordering, sampling, local fits and meshes."""
