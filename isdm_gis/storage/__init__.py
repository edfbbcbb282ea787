"""Atomic writes, locks, the disk cache, table output and QGIS styles."""
