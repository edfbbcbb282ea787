"""Opening delimited text, workbooks and point layers as a RawTable."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from isdm_gis.core.errors import InputError, format_names, suggest_names
from isdm_gis.core.parallel import make_slices
from isdm_gis.geo.points import Points
from isdm_gis.surveys.io.columns import TEXT, RawTable, would_merge_labels
from isdm_gis.surveys.settings import MemoryTable

if TYPE_CHECKING:
    from geopandas import GeoDataFrame

WORKBOOKS = {".xlsx", ".xlsm", ".xls", ".ods"}
LAYERS = {".gpkg", ".shp", ".geojson", ".json", ".fgb", ".gdb", ".kml", ".gpx", ".sqlite", ".zip"}
PARQUET = {".parquet", ".geoparquet"}
# Tried in this order, after any byte-order mark. Statistical guessers misread valid UTF-8.
ENCODINGS = ["utf-8", "windows-1252", "latin-1"]
DELIMITERS = ",;\t|"
TOP_ROWS = 40
LINE_END = r"\r\n?|\n"
CHUNK_BYTES, CHUNK_VALUES = 1 << 23, 1 << 21


def read_table(
    path: Path | str, levels: Mapping[str, Collection[str]] = {}, groups: Collection[str] = ()
) -> pd.DataFrame:
    """Every column of a table or point layer, as numbers where the whole column is numbers.

    The index is the line or row in the file. A layer comes back as a GeoDataFrame. `levels` has
    a fit's classes by column: a column stays text if numbers would merge two of them. The columns
    `groups` are always text.
    """
    raw = replace(open_table(Path(path)), check_missing_codes=False)
    table = raw.data.copy(deep=False)
    for name in table.select_dtypes(exclude=["number", "datetime"]):
        with suppress(InputError):  # a column that nobody uses may hold anything
            table[name] = raw.values(name)
    for name in [*groups, *(name for name in levels if would_merge_labels(levels[name]))]:
        if column := raw.find(name):
            table[column] = raw.class_labels(column)
    return table if raw.geometry is None else make_point_layer(table, raw.geometry)


def make_point_layer(table: pd.DataFrame, locations: Points) -> GeoDataFrame:
    import geopandas

    points = geopandas.points_from_xy(locations.x, locations.y, crs=locations.crs)
    points[np.isnan(locations.x)] = None
    return geopandas.GeoDataFrame(table, geometry=points)


def open_table(path: Path | MemoryTable, layer: str | None = None) -> RawTable:
    """Read a file by its extension. `layer` names a workbook's sheet or a GeoPackage's layer."""
    if isinstance(path, MemoryTable):
        if layer is not None:
            raise InputError(f"layer = '{layer}' applies to files, not to a DataFrame. Remove it.")
        frame = path.frame
        levels = [name for name in frame.index.names if name and name not in frame.columns]
        raw = wrap_frame((frame.reset_index(levels) if levels else frame).rename(columns=str))
        return _raise_if_empty(replace(raw, check_missing_codes=True))
    suffix = path.suffix.lower()
    if layer is not None and suffix not in WORKBOOKS | LAYERS:
        raise InputError(f"layer = '{layer}', but {path.name} has no layers or sheets. Remove it.")
    try:
        if suffix in WORKBOOKS:
            raw = _open_workbook(path, layer)
        elif suffix in LAYERS | PARQUET:
            raw = wrap_frame(open_layer(path, layer), path)
        else:
            with pa.input_stream(path) as stream:
                raw = parse_text(stream.read(), path)
    except csv.Error as error:
        raise InputError(f"{path.name} is not a table: {error}. Check its double quotes.") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}.") from None
    return _raise_if_empty(replace(raw, check_missing_codes=True))


def count_text_rows(path: Path | MemoryTable) -> int:
    """The non-empty lines under a text table's header, in constant memory; 0 for other formats."""
    if isinstance(path, MemoryTable) or path.suffix.lower() in WORKBOOKS | LAYERS | PARQUET:
        return 0
    line_count, last_byte = 0, b"\n"
    with suppress(OSError), pa.input_stream(path) as stream:  # open_table reports the error
        while block := stream.read(1 << 22):
            block = last_byte + block.replace(b"\0", b"")  # NUL bytes pad UTF-16
            codes, last_byte = np.frombuffer(block, np.uint8), block[-1:]
            is_break = (codes == ord("\n")) | (codes == ord("\r"))
            line_count += int(np.count_nonzero(is_break[1:] & ~is_break[:-1]))
    return max(line_count + (last_byte not in b"\r\n") - 1, 0)


def count_rows(path: Path | MemoryTable, layer: str | None) -> int:
    """A table's rows, without loading it. 0 for a workbook, which holds a million at most."""
    if isinstance(path, MemoryTable):
        return len(path.frame)
    if path.suffix.lower() in PARQUET:
        from pyarrow.parquet import read_metadata

        with suppress(OSError, pa.ArrowInvalid):  # open_table reports the error
            return read_metadata(path).num_rows
    if path.suffix.lower() in LAYERS:
        import pyogrio

        with suppress(pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError):
            return max(pyogrio.read_info(path, layer=layer or 0)["features"], 0)
    return count_text_rows(path)


def read_chunks(path: Path | MemoryTable, layer: str | None) -> Iterator[RawTable]:
    """A table's rows in chunks, for counting. Text is streamed, without its malformed rows."""
    if isinstance(path, MemoryTable) or path.suffix.lower() in WORKBOOKS | LAYERS | PARQUET:
        raw = open_table(path, layer)
        for rows in make_slices(len(raw), CHUNK_VALUES // (raw.data.shape[1] + 1) + 1):
            yield raw.take(np.arange(rows.start, rows.stop))
        return
    with suppress(OSError, csv.Error, pa.ArrowInvalid, UnicodeError):  # open_table reports these
        with pa.input_stream(path) as stream:
            head = stream.read(CHUNK_BYTES)
        # An even length suits UTF-16.
        text, encoding = _decode(
            head[: (head.rfind(b"\n") + 1) // 2 * 2] if len(head) == CHUNK_BYTES else head, path
        )
        dialect = _Dialect.sniff(text, path)
        options = dialect.make_options(encoding, lambda row: None, block_size=CHUNK_BYTES)
        for batch in pyarrow.csv.open_csv(path, *options):
            cells = _apply_header(batch.to_pandas(types_mapper=lambda _: TEXT), dialect.names)
            yield RawTable(cells, path, semicolons=dialect.delimiter == ";")


def _raise_if_empty(raw: RawTable) -> RawTable:
    if not len(raw):
        raise InputError(f"{raw.path.name} has no rows under its header.")
    return raw


def open_layer(path: Path, layer: str | None = None) -> pd.DataFrame:
    """A vector layer of any geometry, or a Parquet table."""
    import geopandas
    import pyogrio
    from pyarrow.parquet import read_schema

    try:
        if path.suffix.lower() in PARQUET:
            spatial = b"geo" in (read_schema(path).metadata or {})
            return geopandas.read_parquet(path) if spatial else pd.read_parquet(path)
        names = [name for name, _ in pyogrio.list_layers(path) if name != "layer_styles"]
        return geopandas.read_file(path, layer=_select_layer(names, layer, path), use_arrow=True)
    except (pyogrio.errors.DataSourceError, pa.ArrowInvalid) as error:
        raise InputError(f"{path.name} cannot be read as a layer: {error}") from None


def wrap_frame(table: pd.DataFrame, path: Path = Path("the table")) -> RawTable:
    """A DataFrame or a GeoDataFrame of points as a RawTable."""
    points = table.geometry if hasattr(table, "active_geometry_name") else None
    cells = pd.DataFrame(table if points is None else table.drop(columns=points.name))
    cells.index = pd.RangeIndex(1, len(cells) + 1)
    raw = RawTable(cells, path, "row" if points is None else "feature")
    return raw if points is None else replace(raw, geometry=_extract_points(points, raw))


def _extract_points(points: Any, raw: RawTable) -> Points:
    import shapely

    shapes = np.asarray(points.array)
    coordinates, owners = shapely.get_coordinates(shapes, return_index=True)
    if len(several := owners[1:][owners[1:] == owners[:-1]]):
        raise InputError(
            f"{raw.locate(several[0])} is a {shapes[several[0]].geom_type}, and a survey must "
            "be one point. Convert the layer to points, such as its centroids."
        )
    x, y = np.full((2, len(shapes)), np.nan)
    x[owners], y[owners] = coordinates.T
    return Points(x, y, points.crs)


def _select_layer(names: list[str], requested: str | None, path: Path) -> str:
    if requested is not None and requested not in names:
        raise InputError(
            f"{path.name} has no layer '{requested}'. {suggest_names(requested, names)}"
        )
    if requested is None and len(names) != 1:
        raise InputError(
            f"{path.name} holds {format_names(names) or 'nothing'}. Name the one to read with "
            "'layer'."
        )
    return requested or names[0]


def _open_workbook(path: Path, layer: str | None) -> RawTable:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(path) as book:
            tables = {
                name: book.get_sheet_by_name(name, load_merged_cells=False)
                for name in book.sheet_names
            }
            filled = [name for name, raw in tables.items() if raw.height]
            rows = tables[_select_layer(filled, layer, path)].to_python(skip_empty_area=False)
    except CalamineError as error:
        raise InputError(f"{path.name} cannot be read as a workbook: {error}.") from None
    text = [[_format_cell(cell) for cell in row] for row in rows]
    header = _find_header_row(text[:TOP_ROWS], path)
    numbers = pd.RangeIndex(header + 2, len(text) + 1)
    cells = pd.DataFrame(text[header + 1 :], numbers, range(len(text[header])), TEXT)
    return RawTable(_apply_header(cells.mask(cells == ""), text[header]), path, "row")


def _format_cell(cell: object) -> str:
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


@dataclass(frozen=True)
class _Dialect:
    """How a text table is laid out. `header_line` is the header's last line, from 1."""

    delimiter: str
    names: list[str]
    header_line: int
    has_quotes: bool

    @classmethod
    def sniff(cls, text: str, path: Path) -> _Dialect:
        import clevercsv

        top = list(islice(io.StringIO(text[:200_000], None), TOP_ROWS))
        dialect = clevercsv.Sniffer().sniff("".join(top), list(DELIMITERS))
        delimiter = (dialect and dialect.delimiter) or ","  # one column has none
        reader = csv.reader(top, delimiter=delimiter)
        rows = [(row, reader.line_num) for row in reader]
        return cls(delimiter, *rows[_find_header_row([row for row, _ in rows], path)], '"' in text)

    def make_options(
        self,
        encoding: str,
        on_uneven_row: Callable[[Any], None] | None = None,
        block_size: int | None = None,
    ) -> tuple[Any, Any, Any]:
        """Arrow's read, parse and convert options. Rows given to `on_uneven_row` are skipped."""
        names = [str(index) for index in range(len(self.names))]
        return (
            pyarrow.csv.ReadOptions(
                column_names=names,
                skip_rows=self.header_line,
                encoding=encoding,
                block_size=block_size,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter,
                newlines_in_values=self.has_quotes,
                ignore_empty_lines=False,
                invalid_row_handler=on_uneven_row and (lambda row: on_uneven_row(row) or "skip"),
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.large_string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )


def _decode(content: bytes, path: Path) -> tuple[str, str]:
    """The text and its encoding."""
    from bs4 import UnicodeDammit

    decoded = UnicodeDammit(content, user_encodings=ENCODINGS)
    text = decoded.unicode_markup or "" if content else ""
    if "\0" in text:
        line = _count_lines(text[: text.index("\0") + 1])
        raise InputError(
            f"{path.name}, line {line} holds a NUL, so it is not text in a known encoding. Save "
            "it as CSV UTF-8."
        )
    return text, decoded.original_encoding or "utf-8"


def parse_text(content: bytes, path: Path) -> RawTable:
    """Delimited text, with every column left as text."""
    text, encoding = _decode(content, path)
    dialect = _Dialect.sniff(text, path)
    uneven_rows: list[Any] = []
    try:
        options = dialect.make_options(encoding, uneven_rows.append)
        table = pyarrow.csv.read_csv(pa.BufferReader(content), *options)
        if uneven_rows:
            padded = _pad_rows(text, uneven_rows, dialect, path).encode()
            table = pyarrow.csv.read_csv(pa.BufferReader(padded), *dialect.make_options("utf-8"))
    except pa.ArrowInvalid as error:
        if _count_lines(text) <= dialect.header_line:
            raise InputError(f"{path.name} has no rows under its header.") from None
        raise InputError(f"{path.name} is not a table: {error}. Check its double quotes.") from None
    cells, first = table.to_pandas(types_mapper=lambda _: TEXT), dialect.header_line + 1
    cells.index = pd.RangeIndex(first, first + len(cells))
    if dialect.has_quotes and _count_lines(text) >= first + len(cells):
        cells.index = _compute_line_numbers(cells, dialect.delimiter, path)
    cells = _apply_header(cells, dialect.names)
    return _raise_if_empty(RawTable(cells, path, semicolons=dialect.delimiter == ";"))


def _count_lines(text: str) -> int:
    returns = text.count("\r") - text.count("\r\n") if "\r" in text else 0
    return text.count("\n") + returns + (not text.endswith(("\r", "\n")))


def _compute_line_numbers(cells: pd.DataFrame, delimiter: str, path: Path) -> pd.Index:
    """Each row's line where values span lines. An unmatched quote that swallows rows is refused."""
    breaks = sum(column.str.count(LINE_END).fillna(0) for _, column in cells.items())
    lines = cells.index + np.asarray(np.cumsum(breaks) - breaks, int)
    for line, row in zip(lines[breaks > 0], cells[breaks > 0].fillna("").to_numpy(), strict=True):
        for value in row:
            further = sum(bool(part.strip()) for part in value.splitlines()[1:])
            if further and value.count(delimiter) >= further * (len(row) - 1):
                raise InputError(
                    f'{path.name}, line {line} opens a double quote (") that takes in the rows '
                    "below it as one value. Remove the quote, or close it on that line."
                )
    return lines


def _pad_rows(text: str, rows: Sequence[Any], dialect: _Dialect, path: Path) -> str:
    """`text` with the `rows` that differ only by trailing blanks at the header's width.

    Any other uneven row is refused.
    """
    delimiter, width = dialect.delimiter, len(dialect.names)
    named = max(index for index, name in enumerate(dialect.names, 1) if name.strip())
    uneven = {re.split(LINE_END, row.text)[0]: row for row in rows}
    lines = re.split(LINE_END, text)
    for index in range(dialect.header_line, len(lines)):
        if (row := uneven.get(lines[index])) is None:
            continue
        content = row.text.rstrip(delimiter + " \t")
        filled = row.actual_columns - row.text[len(content) :].count(delimiter)
        is_whole = row.text == lines[index]
        if content and not (is_whole and filled <= named <= row.actual_columns):
            raise InputError(
                f"{path.name}, line {index + 1} has {row.actual_columns} fields, and the header on "
                f"line {dialect.header_line} has {named}. Correct or remove the line; put any text "
                f"that holds {delimiter!r} in double quotes."
            )
        lines[index] = content + delimiter * (width - filled)
    return "\n".join(lines)


def _find_header_row(rows: Sequence[list[str]], path: Path) -> int:
    """The first row that is about as full as the table. Titles and notes above it are not."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    if not any(filled):
        raise InputError(f"{path.name} is empty.")
    typical = np.median([count for count in filled if count])
    return next(row for row, count in enumerate(filled) if count > typical / 2)


def _apply_header(cells: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Name the columns, and drop blank rows."""
    cells.columns = pd.Index([name.strip() for name in names])
    cells = cells.loc[:, cells.columns != ""]
    blank = np.arange(len(cells))
    for _, column in cells.items():
        rest = column if len(blank) == len(column) else column.iloc[blank]
        blank = blank[(rest.isna() | rest.str.isspace()).to_numpy()]
        if not len(blank):
            return cells
    return cells.drop(index=cells.index[blank])
