"""The QGIS plugin of isdm-gis. It fills in commands and project files; `isdm` does the work.

It runs in QGIS's Python, which may be as old as 3.8, with the standard library and qgis alone.
"""

from typing import Any


def classFactory(iface: Any) -> Any:
    from .provider import Plugin

    return Plugin()
