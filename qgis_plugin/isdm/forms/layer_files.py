"""Layers as files that isdm can read, with the content that QGIS shows.

QGIS silently drops or shifts the malformed rows of delimited text, so those files are checked.
"""

from __future__ import annotations

import csv
import re
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Iterator

from qgis.core import (
    NULL,
    QgsCoordinateReferenceSystem,
    QgsCoordinateTransform,
    QgsCsException,
    QgsFeatureRequest,
    QgsFeatureSource,
    QgsPointXY,
    QgsProcessingContext,
    QgsProcessingException,
    QgsProcessingFeatureSource,
    QgsProcessingFeatureSourceDefinition,
    QgsProcessingFeedback,
    QgsProcessingUtils,
    QgsProviderRegistry,
    QgsRasterLayer,
    QgsRectangle,
    QgsVectorFileWriter,
    QgsVectorLayer,
)
from qgis.PyQt.QtCore import QUrl, QUrlQuery

from .job import Job

DELIMITERS = ",;\t|"
# Options of the delimited text provider under which isdm reads the file as the user means it.
SUPPORTED_OPTIONS = {
    *("type", "delimiter", "xField", "yField", "crs", "geomType", "decimalPoint", "trimFields"),
    *("detectTypes", "field", "maxFields", "spatialIndex", "subsetIndex", "watchFile", "encoding"),
}
SUPPORTED_ENCODINGS = ("utf-8", "utf-16", "system", "iso-8859-1", "latin1", "windows-1252")
MAX_DROPPED_FRACTION = 0.1


@dataclass(frozen=True)
class TextFile:
    path: Path
    options: dict[str, str]

    def is_directly_readable(self, fields: list[str]) -> bool:
        """Whether isdm, given only the file, will find the table that has these fields."""
        return (
            self.options.keys() <= SUPPORTED_OPTIONS
            and self.options.get("encoding", "UTF-8").lower() in SUPPORTED_ENCODINGS
            and [name.strip() for name in self._read_header()[1]]
            == [name.strip() for name in fields]
        )

    def check_rows(self, layer: QgsVectorLayer, feedback: QgsProcessingFeedback) -> None:
        """Hold what QGIS made of the file against the file, before a copy hides the difference."""
        delimiter, header = self._read_header()
        column_count = max(
            (index for index, name in enumerate(header, 1) if name.strip()), default=0
        )
        if column_count < 2:  # not split by a usual delimiter
            return
        row_count = 0
        for row in islice(self._read_rows(delimiter), 1, None):
            row_count += 1
            if len(row) < column_count or "".join(row[len(header) :]).strip():
                raise QgsProcessingException(
                    f"{self.path.name}: row {row_count} under the header has {len(row)} "
                    "fields, and "
                    f"the header has {column_count}. Correct it, looking for a stray "
                    f'{delimiter!r} or ", '
                    "and load the file again."
                )
        unfiltered = QgsVectorLayer(layer.source(), "", layer.providerType())
        unfiltered.setSubsetString("")
        read_count = sum(
            any(value not in (None, NULL, "") for value in feature.attributes())
            for feature in unfiltered.getFeatures()
        )
        if read_count < row_count:
            message = (
                f"QGIS reads only {read_count} of the {row_count} rows of "
                f"{self.path.name}. It drops those "
                'with a stray ", and those whose coordinates are blank or not numbers, as with a '
                "decimal comma that it was not told of."
            )
            if row_count - read_count > MAX_DROPPED_FRACTION * row_count:
                raise QgsProcessingException(f"{message} Correct them, and load the file again.")
            feedback.pushWarning(message)

    def _read_header(self) -> tuple[str, list[str]]:
        """The delimiter that splits the first row most, and that row."""
        splits = [(delimiter, next(self._read_rows(delimiter), [])) for delimiter in DELIMITERS]
        return max(splits, key=lambda split: len(split[1]))

    def _read_rows(self, delimiter: str) -> Iterator[list[str]]:
        is_utf16 = self.options.get("encoding", "").upper() == "UTF-16"
        quote = '"' if '"' in self.options.get("quote", '"') else None
        with self.path.open(
            encoding="utf-16" if is_utf16 else "utf-8-sig", errors="replace"
        ) as file:
            lines = islice(file, int(self.options.get("skipLines", 0)), None)
            try:
                for row in csv.reader(lines, delimiter=delimiter, quotechar=quote):
                    if "".join(row).strip():
                        yield row
            except csv.Error:
                raise QgsProcessingException(
                    f'{self.path.name} is not a table. Look for a stray ", and save it as CSV '
                    "UTF-8."
                ) from None


def find_text_file(layer: QgsVectorLayer) -> TextFile | None:
    """The delimited text behind a layer, if that is what it is."""
    provider, options = layer.providerType(), {}
    if provider == "delimitedtext":
        query = QUrlQuery(QUrl.fromEncoded(layer.source().encode()))
        options = dict(query.queryItems(QUrl.ComponentFormattingOption.FullyDecoded))
    elif provider != "ogr" or layer.storageType() != "CSV":
        return None
    path = Path(QgsProviderRegistry.instance().decodeUri(provider, layer.source())["path"])
    readable = path.is_file() and path.suffix.lower() not in (".zip", ".gz")
    return TextFile(path.absolute(), options) if readable else None


LAYER_FORMATS = (".gpkg", ".shp", ".geojson", ".fgb")
TABLE_FORMATS = (".csv", ".xlsx", ".xls", ".ods")
REPLACEMENT_CHARACTER = "\N{REPLACEMENT CHARACTER}"
# The words by which a message of isdm's, and a user, know each of a layer's properties.
PROPERTIES = {"variable": "its variable", "crs": "its CRS", "nodata": "its no-data values"}


@dataclass(frozen=True)
class LayerFile:
    """`keys` say what the file does not: the layer in it, or what was set in QGIS's properties."""

    path: Path
    name: str
    keys: dict[str, Any] = field(default_factory=dict)

    def require_path(self, *allowed: str) -> Path:
        """The path, for a command that takes no keys but the `allowed`."""
        for key in self.keys.keys() - set(allowed):
            raise QgsProcessingException(
                f"The layer '{self.name}' takes {PROPERTIES[key]} from QGIS and not from its file. "
                "Save it as a GeoTIFF (Export > Save As), and use that."
            )
        return self.path


def format_crs(crs: QgsCoordinateReferenceSystem) -> str | None:
    if not crs.isValid():
        return None
    return crs.authid() if crs.authid().startswith(("EPSG:", "ESRI:")) else crs.toWkt()


def compute_bounds_in_degrees(
    extent: QgsRectangle, crs: QgsCoordinateReferenceSystem, context: QgsProcessingContext
) -> tuple[float, ...]:
    """An extent with no CRS is taken to be in degrees."""
    if crs.isValid():
        degrees = QgsCoordinateReferenceSystem("EPSG:4326")
        transform = QgsCoordinateTransform(crs, degrees, context.transformContext())
        try:
            extent = _transform_box(extent, transform)
        except QgsCsException as error:
            raise QgsProcessingException(
                f"The extent {extent.toString(0)} has no longitude and latitude ({error}). Give a "
                "region, or a raster whose cells to use."
            ) from None
    sides = extent.xMinimum(), extent.yMinimum(), extent.xMaximum(), extent.yMaximum()
    return tuple(round(side, 9) for side in sides)


def _transform_box(extent: QgsRectangle, transform: QgsCoordinateTransform) -> QgsRectangle:
    def contains_point(longitude: float, latitude: float) -> bool:
        back = QgsCoordinateTransform.ReverseTransform
        try:
            return extent.contains(transform.transform(QgsPointXY(longitude, latitude), back))
        except QgsCsException:
            return False

    if transform.sourceCrs().toWkt().startswith(("LOCAL_CS", "ENGCRS")):
        raise QgsCsException("a local CRS")
    box = transform.transformBoundingBox(extent)
    poles = (
        []
        if transform.sourceCrs().isGeographic()
        else [p for p in (-90, 90) if contains_point(0, p)]
    )
    if poles:
        return QgsRectangle(-180, min(box.yMinimum(), *poles), 180, max(box.yMaximum(), *poles))
    # QGIS's way across 180° turns a box that crosses 0° into a belt round the world.
    if box.width() > 180 and not contains_point(0, box.center().y()):
        return transform.transformBoundingBox(extent, handle180Crossover=True)
    return box


def resolve_raster_file(layer: QgsRasterLayer) -> LayerFile:
    keys: dict[str, Any] = {}
    address = layer.source()
    if subdataset := re.fullmatch(r'NETCDF:"?(.+?)"?:([^:]+)', address):
        address, keys["variable"] = subdataset.groups()
    if layer.providerType() != "gdal" or not Path(address).exists():
        raise QgsProcessingException(
            f"The raster '{layer.name()}' is not a file of its own on this computer. Save it as a "
            "GeoTIFF (Export > Save As), and use that."
        )
    provider = layer.dataProvider()
    # QGIS may be set to give the project's CRS to a file that has none; then, too, that is seen.
    if layer.crs().isValid() and layer.crs() != provider.crs():
        keys["crs"] = format_crs(layer.crs())
    nodata_ranges = {_get_user_nodata(layer, band) for band in range(1, layer.bandCount() + 1)}
    if len(nodata_ranges) > 1:
        raise QgsProcessingException(
            f"The bands of '{layer.name()}' differ in the no-data values of its properties. Save "
            "it as a GeoTIFF (Export > Save As), and use that."
        )
    if any(nodata_ranges):
        keys["nodata"] = sorted(nodata_ranges.pop())
    return LayerFile(Path(address).absolute(), layer.name(), keys)


def _get_user_nodata(layer: QgsRasterLayer, band: int) -> frozenset[float]:
    """As stored numbers, which isdm takes. QGIS compares them after the scale and offset."""
    provider = layer.dataProvider()
    if provider.sourceHasNoDataValue(band) and not provider.useSourceNoDataValue(band):
        raise QgsProcessingException(
            f"The raster '{layer.name()}' has its file's no-data value unticked in its "
            "properties, but isdm goes by the file. Tick it again. If the value is real, also "
            "fill the raster's gaps with it, in 'Define covariate'."
        )
    nodata_ranges = provider.userNoDataValues(band)
    if any(nodata_range.min() != nodata_range.max() for nodata_range in nodata_ranges):
        raise QgsProcessingException(
            f"The raster '{layer.name()}' has a range of no-data values in its properties. Save "
            "it as a GeoTIFF (Export > Save As), and use that."
        )
    scale, offset = provider.bandScale(band) or 1, provider.bandOffset(band)
    stored = [(nodata_range.min() - offset) / scale for nodata_range in nodata_ranges]
    # Packed numbers are whole, but for the rounding of what QGIS shows.
    packed = (scale, offset) != (1, 0)
    return frozenset(round(v, 0) if packed and abs(v - round(v, 0)) < 0.1 else v for v in stored)


def resolve_source_file(job: Job, name: str, single_layer: bool, records: bool) -> LayerFile:
    """The features of a parameter, which may be only the selected or the first few."""
    if (source := job.read("Source", name)) is None:
        raise QgsProcessingException(job.algorithm.invalidSourceError(job.parameters, name))
    value = job.parameters[name]
    layer_value = value.source if isinstance(value, QgsProcessingFeatureSourceDefinition) else value
    layer = job.algorithm.parameterAsVectorLayer({name: layer_value}, name, job.context)
    is_subset = isinstance(value, QgsProcessingFeatureSourceDefinition) and (
        value.selectedFeaturesOnly
        or value.featureLimit != -1
        or getattr(value, "filterExpression", "")
    )
    file = None
    if layer is not None and not is_subset:
        file = _find_vector_file(layer) or (_find_delimited_file(layer) if records else None)
    return (
        file if file and not (single_layer and file.keys) else _export_features(source, layer, job)
    )


def resolve_records_file(layer: QgsVectorLayer, job: Job) -> LayerFile:
    return (
        _find_vector_file(layer)
        or _find_delimited_file(layer)
        or _export_features(layer, layer, job)
    )


def _is_unmodified(layer: QgsVectorLayer) -> bool:
    same_fields = layer.fields().names() == layer.dataProvider().fields().names()
    return same_fields and not (layer.subsetString() or layer.isModified())


def _find_delimited_file(layer: QgsVectorLayer) -> LayerFile | None:
    """The file of a delimited text layer, so that isdm accounts for each of its rows."""
    text = find_text_file(layer) if layer.providerType() == "delimitedtext" else None
    if not (text and _is_unmodified(layer) and text.is_directly_readable(layer.fields().names())):
        return None
    keys = {"decimal": text.options.get("decimalPoint")}
    if (x := text.options.get("xField")) and (y := text.options.get("yField")):
        # A layer in which QGIS could place no row has no CRS but the one that was asked for.
        requested_crs = QgsCoordinateReferenceSystem(text.options.get("crs", ""))
        keys.update(x=x, y=y, crs=format_crs(layer.crs() if layer.isSpatial() else requested_crs))
    elif layer.isSpatial():
        return None
    return LayerFile(text.path, layer.name(), {key: value for key, value in keys.items() if value})


def _find_vector_file(layer: QgsVectorLayer) -> LayerFile | None:
    """The layer's file, unless a filter, an edit, a join or another CRS sets the two apart."""
    if layer.providerType() != "ogr" or not _is_unmodified(layer):
        return None
    if layer.crs() != layer.dataProvider().crs():
        return None
    parts = QgsProviderRegistry.instance().decodeUri("ogr", layer.source())
    path, inner = Path(parts["path"]).absolute(), parts.get("layerName") or None
    formats = LAYER_FORMATS if layer.isSpatial() else TABLE_FORMATS
    if path.suffix.lower() not in formats or not path.is_file():
        return None
    if any(parts.get(key) for key in ("layerId", "geometryType", "openOptions", "vsiPrefix")):
        return None
    if len(QgsProviderRegistry.instance().querySublayers(str(path))) < 2:
        return LayerFile(path, layer.name())
    return LayerFile(path, layer.name(), {"layer": inner}) if inner else None


def _export_features(source: QgsFeatureSource, layer: QgsVectorLayer | None, job: Job) -> LayerFile:
    """A copy in Processing's temporary folder of `source`, which is all or part of `layer`."""
    if layer is not None and (text := find_text_file(layer)):
        text.check_rows(layer, job.feedback)
    name = source.sourceName()
    stem = re.sub(r"\W+", "_", name)[:60] or "layer"
    path = QgsProcessingUtils.generateTempFilename(f"{stem}.gpkg")
    options = QgsVectorFileWriter.SaveVectorOptions()
    options.driverName, options.layerName, options.fileEncoding = "GPKG", "features", "UTF-8"
    # A merged or joined layer often has a field 'fid' whose values repeat.
    options.layerOptions = ["FID=isdm_row", "GEOMETRY_NAME=isdm_geometry", "SPATIAL_INDEX=NO"]
    writer = QgsVectorFileWriter.create(
        path,
        source.fields(),
        source.wkbType(),
        source.sourceCrs(),
        job.context.transformContext(),
        options,
    )
    unchecked = []
    if isinstance(source, QgsProcessingFeatureSource):  # isdm repairs invalid polygons itself
        unchecked = [QgsProcessingFeatureSource.Flag.FlagSkipGeometryValidityChecks]
    written, undecodable = 0, None
    for feature in source.getFeatures(QgsFeatureRequest(), *unchecked):
        if job.feedback.isCanceled():
            raise QgsProcessingException("Cancelled.")
        if writer.hasError() or not writer.addFeature(feature):
            raise QgsProcessingException(f"Cannot copy the layer '{name}': {writer.errorMessage()}")
        written += 1
        texts = (value for value in feature.attributes() if isinstance(value, str))
        undecodable = undecodable or next(
            (value for value in texts if REPLACEMENT_CHARACTER in value), None
        )
    del writer  # which closes the file
    if not written:
        raise QgsProcessingException(f"The layer '{name}', or its selection, has no features.")
    if undecodable:
        job.feedback.pushWarning(
            f"QGIS cannot read some letters of '{name}', as in '{undecodable}', so names "
            "that differ "
            "in them count as one. Set the encoding in the layer's properties, under Source."
        )
    return LayerFile(Path(path), name)
