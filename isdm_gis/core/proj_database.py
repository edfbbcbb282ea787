"""Protection against a PROJ database that QGIS, conda or the system names in the environment."""

import os
import sys
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

VARIABLES = ("PROJ_DATA", "PROJ_LIB")


def unset_incompatible_proj_variables() -> None:
    """Unset PROJ_DATA and PROJ_LIB if rasterio's bundled PROJ cannot use their database.

    Rasterio reads them each time it opens a file, so no narrower override is possible.
    """
    if not (variables := [name for name in VARIABLES if name in os.environ]):
        return
    spec = find_spec("rasterio")
    bundled = Path(spec.origin).with_name("proj_data") if spec and spec.origin else None
    if bundled is None or not (required := _read_layout_version(str(bundled))):
        return  # not a wheel: the variables belong to this installation
    for name in variables:
        version = _read_layout_version(os.environ[name])
        if version[:1] != required[:1] or version < required:
            del os.environ[name]
    if "rasterio" in sys.modules and not os.environ.keys() & VARIABLES:
        sys.modules["rasterio"].env.set_proj_data_search_path(str(bundled))


def _read_layout_version(search_path: str) -> list[int]:
    """The major and minor version of the first proj.db on `search_path`, or an empty list."""
    import sqlite3

    files = (Path(directory, "proj.db").absolute() for directory in search_path.split(os.pathsep))
    query = "SELECT value FROM metadata WHERE key LIKE 'DATABASE.LAYOUT.VERSION.%' ORDER BY key"
    try:
        uri = next(filter(Path.is_file, files)).as_uri()
        with closing(sqlite3.connect(f"{uri}?immutable=1", uri=True)) as database:
            return [int(value) for (value,) in database.execute(query)]
    except StopIteration, sqlite3.Error:
        return []
