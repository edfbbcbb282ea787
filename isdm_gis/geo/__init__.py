"""The grid, CRS and geodesy, and raster and vector I/O."""
