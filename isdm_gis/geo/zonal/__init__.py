"""Exact zonal statistics of rasters under polygons."""
