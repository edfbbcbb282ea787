"""Project sections as QGIS tables, and the project file built from them."""
