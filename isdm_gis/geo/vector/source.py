"""Reading the geometries of a vector file, filtered by field values."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError
from pyproj import CRS

from isdm_gis.core.errors import InputError, add_error_context, format_names, suggest_names
from isdm_gis.core.progress import emit_notice
from isdm_gis.geo.geodesy import get_metres_per_unit
from isdm_gis.geo.points import Extent, Points, validate_crs
from isdm_gis.geo.settings import FieldValues
from isdm_gis.geo.vector.segments import VERTEX_SPACING_METRES, Polylines, split_simple_lines

POINT, LINE, POLYGON = 0, 1, 2
FEATURE_BATCH_SIZE = 5000


class FieldTable(NamedTuple):
    """The ids of a file's features, and some of their fields."""

    ids: np.ndarray
    fields: dict[str, np.ndarray]


def select_ids(tables: list[FieldTable], keep: FieldValues) -> list[np.ndarray]:
    """For each table, the sorted ids of the features that have a requested value in every field."""
    selected = np.ones(sum(len(table.ids) for table in tables), bool)
    for field, requested in keep.items():
        texts = [_to_text(value) for table in tables for value in table.fields[field].tolist()]
        selected &= _match_values(field, texts, requested)
    if not selected.any():
        raise InputError(
            f"no feature has all the values of keep, in {format_names(keep)}. Loosen it."
        )
    parts = np.split(selected, np.cumsum([len(table.ids) for table in tables[:-1]], dtype=int))
    return [np.sort(table.ids[part]) for table, part in zip(tables, parts, strict=True)]


def _match_values(field: str, texts: list[str], values: Sequence[object]) -> np.ndarray:
    available, requested = set(texts), [_to_text(value) for value in values]
    if missing := [text for text in requested if text not in available]:
        hint = suggest_names(missing[0], sorted(available))
        message = f"no feature has {field} = {format_names(missing)}. {hint}"
        if missing == requested:
            raise InputError(message)
        emit_notice(message)
    return np.array([text in requested for text in texts])


def _to_text(value: object) -> str:
    # A field of integers is read as floats once it has a blank.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


@dataclass(frozen=True)
class Features:
    """Single-part, non-empty shapely geometries, with their CRS."""

    geometries: np.ndarray
    crs: CRS

    def __len__(self) -> int:
        return len(self.geometries)

    def select_dimension(self, dimension: int) -> Features:
        """The geometries of one `dimension`: POINT, LINE or POLYGON."""
        selected = shapely.get_dimensions(self.geometries) == dimension
        return Features(self.geometries[selected], self.crs)

    def make_valid(self) -> Features:
        """Repair self-intersecting rings, of which GEOS would otherwise drop one loop."""
        return Features(_explode_geometries(shapely.make_valid(self.geometries)), self.crs)

    def get_vertices(self) -> Points:
        x, y = shapely.get_coordinates(self.geometries).T
        return Points(x, y, self.crs)

    def with_vertices(self, points: Points) -> Features:
        """The same geometries with their vertices replaced by `points`."""
        transformed = np.column_stack([points.x, points.y])
        return Features(shapely.set_coordinates(self.geometries.copy(), transformed), points.crs)

    def densify(self) -> Features:
        """Insert vertices, so that long edges stay accurate when reprojected."""
        longest = VERTEX_SPACING_METRES / get_metres_per_unit(self.crs)
        long = shapely.length(self.geometries) > longest
        geometries = self.geometries.copy()
        geometries[long] = shapely.segmentize(geometries[long], longest)
        return Features(geometries, self.crs)


class FeatureBatch(NamedTuple):
    """Some of a file's features: the lines, and the points and polygons."""

    lines: Polylines
    others: Features


@dataclass(frozen=True)
class FeatureFile:
    """A layer of a vector file. If `selected_ids` is None, all of its features are read."""

    path: Path
    layer: str
    selected_ids: np.ndarray | None
    extent: Extent
    crs: CRS

    @classmethod
    def from_path(
        cls, path: Path, layer: str | None, keep: FieldValues | None, crs: str | None = None
    ) -> FeatureFile:
        """Read the header. `crs` replaces the CRS that the file states."""
        return cls.from_paths([path], layer, keep, crs)[0]

    @classmethod
    def from_paths(
        cls, paths: Sequence[Path], layer: str | None, keep: FieldValues | None, crs: str | None
    ) -> list[FeatureFile]:
        """The parts of one layer, such as counties. A value of `keep` need be in only one."""
        files = [cls._read_header(path, layer, list(keep or ()), crs) for path in paths]
        _validate_layer_files(files)
        if not keep:
            return files
        tables = [file._read_fields(list(keep)) for file in files]
        with add_error_context(str(paths[0]) if len(paths) == 1 else format_names(paths, 2)):
            selected_ids = select_ids(tables, keep)
        return [
            replace(file, selected_ids=ids) for file, ids in zip(files, selected_ids, strict=True)
        ]

    @classmethod
    def _read_header(
        cls, path: Path, layer: str | None, fields: list[str], crs: str | None
    ) -> FeatureFile:
        with _translate_read_errors(path):
            layer = _choose_layer(path, layer)
            _check_shapefile(path)
            info = pyogrio.read_info(path, layer=layer, force_total_bounds=True)
            if info["features"] == 0 or info["total_bounds"] is None:
                raise InputError("has no feature with a geometry. Check how it was exported.")
            for field in fields:
                if field not in info["fields"]:
                    raise InputError(
                        f"has no field '{field}'. {suggest_names(field, info['fields'])}"
                    )
        west, south, east, north = bounds = info["total_bounds"]
        available = validate_crs(path, crs or info["crs"], bounds)
        return cls(path, layer, None, Extent(west, south, east, north, available), available)

    def _read_fields(self, fields: list[str]) -> FieldTable:
        with _translate_read_errors(self.path):
            header, ids, _, columns = pyogrio.raw.read(
                self.path, self.layer, columns=fields, read_geometry=False, return_fids=True
            )
        return FieldTable(ids, dict(zip(header["fields"], columns, strict=True)))

    def read_polygons(self) -> Features:
        batches = [batch.others.geometries for batch in self.read_batches()]
        features = Features(np.concatenate([np.empty(0, object), *batches]), self.crs)
        return features.make_valid().select_dimension(POLYGON)

    def read_batches(self, within: Extent | None = None) -> Iterator[FeatureBatch]:
        """The features, or at least all that reach into `within`, which is in the file's CRS."""
        if self.selected_ids is not None and not len(self.selected_ids):
            return
        with (
            _translate_read_errors(self.path),
            pyogrio.open_arrow(
                self.path,
                layer=self.layer,
                columns=[],
                bbox=within and (within.west, within.south, within.east, within.north),
                return_fids=True,
                batch_size=FEATURE_BATCH_SIZE,
                use_pyarrow=True,
            ) as (_, stream),
        ):
            for batch in stream:
                ids, shapes = batch[0].to_numpy(), batch[-1]
                shapes = getattr(shapes, "storage", shapes)  # where GeoArrow's types are loaded
                if self.selected_ids is not None:
                    selected = (
                        self.selected_ids.take(np.searchsorted(self.selected_ids, ids), mode="clip")
                        == ids
                    )
                    ids, shapes = ids[selected], shapes.filter(selected)
                simple, other_indices = split_simple_lines(shapes)
                parts = self._parse(
                    ids[other_indices], shapes.take(other_indices).to_numpy(zero_copy_only=False)
                )
                is_line = shapely.get_dimensions(parts) == LINE
                lines = Polylines.concatenate(simple, Polylines.from_geometries(parts[is_line]))
                yield FeatureBatch(lines, Features(parts[~is_line], self.crs))

    def _parse(self, ids: np.ndarray, shapes: np.ndarray) -> np.ndarray:
        try:
            return _explode_geometries(shapely.from_wkb(shapes, on_invalid="fix"))
        except NotImplementedError:  # arcs, which only the slower reader straightens
            shapes = pyogrio.raw.read(self.path, self.layer, columns=[], fids=ids)[2]
            return _explode_geometries(shapely.from_wkb(shapes, on_invalid="fix"))


def _validate_layer_files(files: list[FeatureFile]) -> None:
    first_with: dict[str, Path] = {}
    for file in files:
        if file.crs != files[0].crs:
            raise InputError(
                f"{files[0].path} is in '{files[0].crs.name}' and {file.path} in "
                f"'{file.crs.name}', but the parts of a layer share one CRS. Merge them in a GIS."
            )
        edges = file.extent.west, file.extent.south, file.extent.east, file.extent.north
        rounded = " ".join(f"{edge:.10g}" for edge in edges)  # as formats round them
        if (duplicate := first_with.setdefault(rounded, file.path)) != file.path:
            raise InputError(
                f"{duplicate} and {file.path} have the same extent, so one seems to be a copy "
                "of the other. Name one of them."
            )


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    with add_error_context(str(path)):
        try:
            yield
        except (DataSourceError, DataLayerError, OSError) as error:
            raise InputError(
                f"cannot be read as a vector file, such as a GeoPackage or a shapefile: {error} "
                "Check that the download is complete, and unpack it if it is an archive."
            ) from None


def _check_shapefile(path: Path) -> None:
    """GDAL silently leaves out the features past the end of a truncated .shp or .dbf."""
    if path.suffix.lower() != ".shp":
        return
    for part in filter(Path.exists, (path, path.with_suffix(".dbf"), path.with_suffix(".DBF"))):
        with part.open("rb") as file:
            header = file.read(28).ljust(28, b"\0")
        rows, start, width = struct.unpack_from("<IHH", header, 4)
        declared = 2 * int.from_bytes(header[24:], "big") if part == path else start + rows * width
        if (size := part.stat().st_size) < declared:
            raise InputError(
                f"{part.name} has {size:,} of its {declared:,} bytes. Copy or download it again."
            )


def _choose_layer(path: Path, layer: str | None) -> str:
    if path.suffix.lower() in (".parquet", ".geoparquet"):
        raise InputError("is GeoParquet, which recipes do not read. Save it as a GeoPackage.")
    if "!" in str(path):  # pyogrio takes what follows it for a member of an archive
        raise InputError("has a '!' in its path, which the vector reader cannot take. Rename it.")
    names = [name for name, geometry in pyogrio.list_layers(path) if geometry]
    if not names:
        raise InputError("has no layer with geometries. Give a GeoPackage or a shapefile.")
    if layer is None and len(names) > 1:
        raise InputError(f"has the layers {format_names(names)}. Name one with layer.")
    if layer is not None and layer not in names:
        raise InputError(f"has no layer '{layer}'. {suggest_names(layer, names)}")
    return layer or names[0]


def _explode_geometries(geometries: np.ndarray) -> np.ndarray:
    while (multiple := shapely.get_type_id(geometries) >= shapely.GeometryType.MULTIPOINT).any():
        geometries = np.append(geometries[~multiple], shapely.get_parts(geometries[multiple]))
    return geometries[shapely.get_num_coordinates(geometries) > 0]
