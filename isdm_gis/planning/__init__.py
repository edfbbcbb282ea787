"""Products for conservation planners: units, ranges, and files for their own tools."""
