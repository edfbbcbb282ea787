"""A simulated project with a known true map, in the formats that people download."""

from isdm_gis.example.project import write_example

__all__ = ["write_example"]
