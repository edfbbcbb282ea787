"""Thinning to one record an H3 hexagon, and the H3 index of millions of points.

On each face of H3's icosahedron, seen from the Earth's centre, the hexagons are a plain lattice.
Rounding to it groups points several times faster than H3 finds their cells. H3 then names the
cell of one point a group, and of every point too near a border for the grouping to be certain.

A hexagon's records are put in an order that the file's order does not affect, and the seed draws
a position in it. The order is by point, and within a point by the table's columns. Only the part
of it in which the draw fell is ever worked out.
"""

from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from isdm_gis.core.arrays import expand_ranges
from isdm_gis.core.errors import InputError
from isdm_gis.core.parallel import (
    CHUNK_SIZE,
    compute_in_chunks,
    get_thread_count,
    make_slices,
    map_threads,
)
from isdm_gis.core.progress import emit_notice
from isdm_gis.geo.points import LONGITUDE_LATITUDE, Points
from isdm_gis.surveys.io.columns import RawTable, filter_rows, find_column, normalize_name
from isdm_gis.surveys.seasons import find_seasons
from isdm_gis.surveys.table import Ledger, SurveyTable

EARTH_M2 = 5.10065622e14
# Resolution 13 is 7 m across. In finer ones H3's own rounding errors begin to show.
MEAN_AREAS_M2 = EARTH_M2 / (2 + 120 * 7.0 ** np.arange(14))
# The cells of resolution 0 that are centred on the icosahedron's corners.
PENTAGONS = [
    0x8001FFFFFFFFFFF | base << 45 for base in (4, 14, 24, 38, 49, 58, 63, 72, 83, 97, 107, 117)
]
# The lattice of each odd resolution is turned by this angle.
ODD_RESOLUTION_ROTATION = np.arcsin(np.sqrt(3 / 28))
# In steps of the lattice, far above the rounding errors at the finest resolution.
BORDER_TOLERANCE = 1e-5
AXIS_BITS = 25
CARDINALITY_SAMPLE_SIZE = 2000
OPPORTUNISTIC_IDENTIFIERS = ("checklist_id", "sampling_event_identifier", "gbif_id")


@dataclass(frozen=True)
class Hexagons:
    """The H3 resolution that was used, and the mean area of the hexagons that hold records."""

    resolution: int
    area_km2: float

    @classmethod
    def from_cells(cls, cells: np.ndarray, resolution: int) -> Hexagons:
        from h3ronpy import cells_area_km2

        sample = np.sort(cells)[:: len(cells) // 1000 + 1].copy()
        return cls(resolution, float(np.asarray(cells_area_km2(sample)).mean()))

    @property
    def spacing_km(self) -> float:
        """The distance between the centres of neighbours."""
        return float(_compute_spacing(self.area_km2))

    def __str__(self) -> str:
        return (
            f"H3 resolution {self.resolution}: {self.area_km2:.3g} km² each, "
            f"{self.spacing_km:.3g} km between centres"
        )


def find_nearest_resolution(metres: float) -> int:
    """The resolution whose neighbours' centres are nearest to `metres` apart, by ratio."""
    return int(np.argmin(np.abs(np.log(_compute_spacing(MEAN_AREAS_M2) / metres))))


def _compute_spacing(area: np.ndarray | float) -> np.ndarray:
    return np.sqrt(2 * np.asarray(area) / np.sqrt(3))


def index_hexagons(degrees: Points, resolution: int) -> tuple[np.ndarray, np.ndarray]:
    """Each point's position in the second array, which lists the H3 cells that hold any."""
    chunks = make_slices(len(degrees), max(CHUNK_SIZE, len(degrees) // get_thread_count() + 1))
    groups = map_threads(lambda chunk: _grouped(degrees[chunk], resolution), chunks)
    hexagon, cells = pd.factorize(np.concatenate([subset for _, subset in groups]))
    of_group = np.split(hexagon.astype(np.int32), np.cumsum([len(subset) for _, subset in groups]))
    return np.concatenate([of_group[n].take(group) for n, (group, _) in enumerate(groups)]), cells


def _grouped(degrees: Points, resolution: int) -> tuple[np.ndarray, np.ndarray]:
    """Each point's group, and each group's cell. Several groups may be of one cell."""
    from h3ronpy.vector import coordinates_to_cells

    points = np.empty(len(degrees), np.int64)
    for part in make_slices(len(degrees), CHUNK_SIZE):
        points[part] = _round_to_lattice(degrees[part], resolution)
    ambiguous = np.flatnonzero(points < 0)
    points[ambiguous] = -1 - ambiguous
    group, groups = pd.factorize(points, size_hint=1)
    member = np.empty(len(groups), np.int32)
    member[group] = np.arange(len(group), dtype=np.int32)
    return group, np.asarray(coordinates_to_cells(degrees.y[member], degrees.x[member], resolution))


def _round_to_lattice(degrees: Points, resolution: int) -> np.ndarray:
    """A number that is equal for points in one hexagon and on one face; -1 near a border."""
    directions = _to_direction_vectors(degrees.x, degrees.y)
    corners, centres = _build_icosahedron()
    face = int(np.argmax(centres @ directions[:, 0]))
    if _multiply_matrix(np.linalg.inv(corners[face]), directions).min() > 0:
        return _round_on_face(face, directions, resolution)
    faces = _multiply_matrix(centres, directions).argmax(axis=0)
    points = np.empty(len(degrees), np.int64)
    for face in np.flatnonzero(np.bincount(faces)).tolist():
        points[faces == face] = _round_on_face(face, directions[:, faces == face], resolution)
    return points


def _round_on_face(face: int, directions: np.ndarray, resolution: int) -> np.ndarray:
    corner, up = _build_icosahedron()[0][face, :, 0], _build_icosahedron()[1][face]
    to_corner = corner / (corner @ up) - up
    along = to_corner * 2 * np.sqrt(7) ** resolution / (to_corner @ to_corner)
    angles = ODD_RESOLUTION_ROTATION * (resolution % 2) + np.radians([-30, 90])
    axes = np.outer(np.cos(angles), along) + np.outer(np.sin(angles), np.cross(up, along))
    i, j, height = _multiply_matrix(np.vstack([axes * 2 / np.sqrt(3), up]), directions)
    i, j = i / height, j / height
    # The three families of borders are where these are integers.
    lines = np.array([2 * i + j, i + 2 * j, i - j])
    strips = np.floor(lines)
    ambiguous = (np.abs(lines - strips - 0.5) > 0.5 - BORDER_TOLERANCE).any(axis=0)
    steps = np.floor(np.array([strips[0] + strips[2] + 2, strips[1] - strips[2] + 1]) / 3)
    i, j = (steps + (1 << AXIS_BITS - 1)).astype(np.int64)
    return np.where(ambiguous, -1, (face << AXIS_BITS | i) << AXIS_BITS | j)


def _to_direction_vectors(longitude: np.ndarray, latitude: np.ndarray) -> np.ndarray:
    """Vectors from the centre of H3's sphere, of any length. Tangents are faster than sines."""
    half = np.tan(longitude * (np.pi / 360))
    squared = half * half
    return np.array([1 - squared, 2 * half, np.tan(latitude * (np.pi / 180)) * (1 + squared)])


def _multiply_matrix(matrix: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """matrix @ directions, without BLAS, whose threads would contend with the thread pool."""
    return np.einsum("ij,jn->in", matrix, directions)


@cache
def _build_icosahedron() -> tuple[np.ndarray, np.ndarray]:
    """Unit vectors: each face's corners as the columns of a matrix, and its centre."""
    from h3ronpy.vector import cells_to_coordinates

    locations = cells_to_coordinates(np.array(PENTAGONS, np.uint64))
    points = _to_direction_vectors(np.asarray(locations["lng"]), np.asarray(locations["lat"]))
    points /= np.linalg.norm(points, axis=0)
    threes = np.array([points[:, three] for three in combinations(range(12), 3)])
    corners = threes[((threes.mT @ threes) > 0).all(axis=(1, 2))]
    centres = corners.sum(axis=2)
    return corners, centres / np.linalg.norm(centres, axis=1, keepdims=True)


def thin_raw_table(
    raw: RawTable, points: Points, metres: float, seed: int
) -> tuple[np.ndarray, Hexagons, Ledger]:
    """A mask of the retained rows, the hexagons, and the ledger of the other rows."""
    located = np.isfinite(points.x)
    if not located.any():
        raise InputError(f"no record of {raw.path.name} has coordinates. Check their columns.")
    cells = raw.data if located.all() else filter_rows(raw.data, located)
    kept = located.copy()
    kept[located], hexagons, reason = _thin_records(
        points if located.all() else points[located], cells, metres, seed, by_year=True
    )
    ledger = Ledger("thin", len(raw))
    ledger = ledger.add_drop(np.count_nonzero(~located), "missing", "no value for coordinates")
    return kept, hexagons, ledger.add_drop(ledger.used - np.count_nonzero(kept), "thin", reason)


def thin_survey(table: SurveyTable, metres: float, seed: int) -> SurveyTable:
    """Keep one record a hexagon or, where the source has sites, one site with all its records.

    Presences are thinned species by species, so that those of one never displace another's.
    """
    points, site, masks = table.points, table.site, {}
    assert points is not None
    if table.presence_only and table.species:
        for species in table.species:
            usable = table.outcomes[species].usable
            masks[species] = usable.copy()
            masks[species][usable], _, reason = _thin_records(
                points[usable], filter_rows(table.raw.data, usable), metres, seed, by_year=False
            )
        kept = np.any(list(masks.values()), axis=0)
    elif site is None:
        by_year = not table.single_season
        kept, _, reason = _thin_records(points, table.raw.data, metres, seed, by_year=by_year)
    else:
        order = np.lexsort([points.y, points.x, site])
        codes, first = np.unique(site[order], return_index=True)
        sites = pd.DataFrame({"site": codes})
        drawn, hexagons, _ = _thin_records(points[order[first]], sites, metres, seed, by_year=False)
        kept, reason = np.isin(site, codes[drawn]), f"thinned to one site a hexagon ({hexagons})"
    emit_notice(f"{table.name}: {reason}.")
    outcomes = {name: table.outcomes[name].exclude(~masks[name], "thin", reason) for name in masks}
    return replace(table, outcomes={**table.outcomes, **outcomes}).drop(~kept, "thin", reason)


def _thin_records(
    points: Points, table: pd.DataFrame, metres: float, seed: int, *, by_year: bool
) -> tuple[np.ndarray, Hexagons, str]:
    """A mask of one record a hexagon, the hexagons, and the ledger's reason for the other rows.

    With `by_year`, the mask also has one record of every other year at each drawn location.
    """
    if points.crs.is_engineering:
        raise InputError(
            f"thinning needs places on the Earth, and '{points.crs.name}' is a local CRS. "
            "Remove 'thin', or give the real CRS."
        )
    degrees, resolution = points.to_crs(LONGITUDE_LATITUDE), find_nearest_resolution(metres)
    hexagon, cells = index_hexagons(degrees, resolution)
    random_bits = _mix_bits(cells ^ _mix_bits(np.array([seed % 2**64], np.uint64)))
    kept = _draw_rows(hexagon, random_bits, degrees, table)
    if by_year and not _is_opportunistic(table):
        kept |= _draw_other_years(kept, hexagon, random_bits, degrees, table)
    hexagons = Hexagons.from_cells(cells, resolution)
    unit = "record" if kept.sum() == len(cells) else "location, with a record of each year,"
    return kept, hexagons, f"thinned to one {unit} a hexagon ({hexagons})"


def _is_opportunistic(table: pd.DataFrame) -> bool:
    """Whether the records are eBird's or GBIF's, whose years would favour popular locations."""
    if any(find_column(table, name) for name in OPPORTUNISTIC_IDENTIFIERS):
        return True
    column = find_column(table, "protocol")
    protocols = " ".join(map(normalize_name, table[column].unique())) if column else ""
    return "stationary" in protocols or "traveling" in protocols


def _draw_other_years(
    kept: np.ndarray,
    hexagon: np.ndarray,
    random_bits: np.ndarray,
    degrees: Points,
    table: pd.DataFrame,
) -> np.ndarray:
    """A mask of one record for each year that a `kept` record's location has besides its own."""
    location = compute_in_chunks(lambda part: _hash_points(degrees[part]), len(kept), np.uint64)
    drawn_location = np.empty(len(random_bits), np.uint64)
    drawn_location[hexagon[kept]] = location[kept]
    mask = location == drawn_location[hexagon]
    table, hexagon = filter_rows(table, mask), hexagon[mask].astype(np.int64)
    if (seasons := find_seasons(table)) is None:
        return kept
    year, labels = pd.factorize(seasons, sort=True)
    keys, group = np.unique(hexagon * (len(labels) + 1) + year + 1, return_inverse=True)
    random_bits = _mix_bits(
        random_bits[keys // (len(labels) + 1)] + keys.view(np.uint64) % (len(labels) + 1)
    )
    is_new = ~np.isin(group, group[kept[mask]]) & (year >= 0)
    mask[mask] = _draw_rows(group, random_bits, degrees[mask], table) & is_new
    return mask


def _draw_rows(
    group: np.ndarray, random_bits: np.ndarray, degrees: Points, table: pd.DataFrame
) -> np.ndarray:
    """A mask of one row a group, drawn uniformly by that group's 64 bits of `random_bits`."""
    sizes = np.bincount(group)
    draws = _Draws(
        None, group, sizes, (random_bits % sizes.astype(np.uint64)).astype(np.int64), random_bits
    )
    kept = np.zeros(len(group), bool)
    draws = draws.refine(
        compute_in_chunks(lambda part: _hash_points(degrees[part]), len(kept), np.uint64), kept
    )
    columns = _rank_columns_by_cardinality(table, draws.sample(len(kept)))
    if columns and len(draws.sizes):
        draws = draws.refine(_hash_column(table.iloc[:, columns[0]]), kept)
    kept[draws.resolve_ties(degrees, table, columns)] = True
    return kept


@dataclass(frozen=True)
class _Draws:
    """Groups of rows, from each of which the row at `position` is wanted. None is every row."""

    rows: np.ndarray | None
    group: np.ndarray
    sizes: np.ndarray
    position: np.ndarray
    random_bits: np.ndarray

    def refine(self, hashes: np.ndarray, kept: np.ndarray) -> _Draws:
        """Order each group by hash. Mark the draws that this settles, and return the rest."""
        # One sort of numbers that hold group, hash and row is several times faster than argsort.
        row_bits, group_bits = (np.uint64(n.bit_length()) for n in (len(kept), len(self.sizes)))
        row_mask = (np.uint64(1) << row_bits) - np.uint64(1)

        def packed(part: slice) -> np.ndarray:
            rows = np.arange(part.start, part.stop) if self.rows is None else self.rows[part]
            group = self.group[part].astype(np.uint64) << np.uint64(64) - group_bits
            return group | (hashes.take(rows) >> group_bits & ~row_mask) | rows.view(np.uint64)

        keys = compute_in_chunks(packed, len(self.group), np.uint64)
        keys.sort()
        drawn = np.cumsum(self.sizes) - self.sizes + self.position
        starts = np.searchsorted(keys, keys[drawn] & ~row_mask)
        sizes = np.searchsorted(keys, keys[drawn] | row_mask, "right") - starts
        tied = sizes > 1
        kept[keys[drawn[~tied]] & row_mask] = True
        group, slots = expand_ranges(starts[tied], sizes[tied])
        rows = (keys.take(slots) & row_mask).view(np.int64)
        return _Draws(rows, group, sizes[tied], (drawn - starts)[tied], self.random_bits[tied])

    def sample(self, length: int) -> np.ndarray:
        """Mark the rows of a few whole groups, chosen without regard to the file's order."""
        assert self.rows is not None
        order = np.argsort(self.random_bits)
        few = order[: np.searchsorted(np.cumsum(self.sizes[order]), CARDINALITY_SAMPLE_SIZE) + 1]
        mask = np.zeros(length, bool)
        starts = np.cumsum(self.sizes) - self.sizes
        mask[self.rows[expand_ranges(starts[few], self.sizes[few])[1]]] = True
        return mask

    def resolve_ties(self, degrees: Points, table: pd.DataFrame, by: list[int]) -> np.ndarray:
        """The rows that are drawn, when each group is sorted by point and then by every column."""
        assert self.rows is not None
        order = np.argsort(self.rows)
        rows, mask = self.rows[order], np.zeros(len(table), bool)
        mask[rows] = True
        columns = [self.group[order], _hash_points(degrees[rows])]
        cells = filter_rows(table, mask)
        columns += [_to_sortable(cells.iloc[:, index]) for index in by]
        tied = pa.table(columns, names=[str(index) for index in range(len(columns))])
        ranks = pc.sort_indices(tied, [(name, "ascending") for name in tied.column_names])
        return rows[ranks.to_numpy()[np.cumsum(self.sizes) - self.sizes + self.position]]


def _rank_columns_by_cardinality(table: pd.DataFrame, sample: np.ndarray) -> list[int]:
    """Identifiers and dates first. Results have few distinct values, so they come last, and order
    only records that are otherwise the same."""
    columns = [_to_sortable(column) for _, column in filter_rows(table, sample).items()]
    variety = [pc.count_distinct(column).as_py() for column in columns]
    return sorted(range(len(columns)), key=lambda index: -variety[index])


def _to_sortable(column: pd.Series) -> pa.Array | pa.ChunkedArray:
    mixed = column.dtype == object or isinstance(column.dtype, pd.CategoricalDtype)
    return pa.array(column.astype("string") if mixed else column)


def _hash_points(degrees: Points) -> np.ndarray:
    """Of coordinates to the centimetre, so that a change of file format does not alter the draw."""
    x, y = (np.rint(part * 1e7).astype(np.int64).view(np.uint64) for part in (degrees.x, degrees.y))
    return _mix_bits(x << np.uint64(32) ^ y)


def _hash_column(column: pd.Series) -> np.ndarray:
    """Equal for equal values, and mostly unequal for others: of text, only the end is read."""
    if column.dtype.kind in "iufb":
        numbers = np.asarray(column.astype(float))
        return compute_in_chunks(
            lambda part: _mix_bits((numbers[part] + 0.0).view(np.uint64)), len(numbers), np.uint64
        )
    values = _to_sortable(column)
    chunks = getattr(values, "chunks", [values])
    return np.concatenate(
        map_threads(lambda chunk: _mix_bits(_read_suffixes(chunk.cast(pa.large_string()))), chunks)
    )


def _read_suffixes(text: pa.Array) -> np.ndarray:
    """Up to eight bytes from the end of each text, as a number."""
    _, offsets, content = text.fill_null("").buffers() if text.null_count else text.buffers()
    start = 0 if text.null_count else text.offset
    ends = np.frombuffer(offsets, np.int64)[start : start + len(text) + 1]
    padded = np.concatenate(
        [np.zeros(8, np.uint8), np.frombuffer(content or b"", np.uint8)[ends[0] : ends[-1]]]
    )
    words = np.ndarray(len(padded) - 7, "<u8", padded, strides=1)
    surplus = 8 * np.maximum(8 - np.diff(ends), 0)
    return words[ends[1:] - ends[0]] >> surplus.view(np.uint64)


def _mix_bits(bits: np.ndarray) -> np.ndarray:
    """The SplitMix64 hash."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)
