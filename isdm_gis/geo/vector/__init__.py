"""Reading vector files, and geometries as arrays."""
