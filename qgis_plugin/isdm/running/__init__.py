"""Running programs outside QGIS: the isdm command, and the installer of its environment."""
