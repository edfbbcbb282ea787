"""Inputs for Marxan, prioritizr and Zonation, with the boundary lengths between units."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import rasterio
import shapely

from isdm_gis.geo.geodesy import get_metres_per_unit, to_geocentric
from isdm_gis.geo.grid import Grid
from isdm_gis.geo.points import Points
from isdm_gis.geo.raster.geotiff import write_raster
from isdm_gis.geo.vector.segments import PolygonEdges
from isdm_gis.planning.polygons import write_polygons
from isdm_gis.storage.layout import PlanLayout
from isdm_gis.storage.tables import write_csv

# Metres. Edges this close are one border, whether or not they have the same vertices.
TOLERANCE = 0.1
FREE, LOCKED_IN, LOCKED_OUT = 0, 2, 3
MIN_PROTECTED_FRACTION = 0.5  # of a unit's or a cell's area
NO_MASK = 255
MARXAN_OPTIONS = {
    "BLM": 0,
    "PROP": 0.5,
    "RANDSEED": -1,
    "NUMREPS": 10,
    "NUMITNS": 1_000_000,
    "STARTTEMP": -1,
    "NUMTEMP": 10_000,
    "RUNMODE": 1,
    "ITIMPTYPE": 1,
    "HEURTYPE": -1,
    "MISSLEVEL": 0.95,
    "VERBOSITY": 1,
    "INPUTDIR": "input",
    "PUNAME": "pu.dat",
    "SPECNAME": "spec.dat",
    "PUVSPRNAME": "puvspr.dat",
    "BOUNDNAME": "bound.dat",
    "OUTPUTDIR": "output",
    "SCENNAME": "output",
    "SAVEBEST": 3,
    "SAVESUMMARY": 3,
    "SAVETARGMET": 3,
    "SAVESUMSOLN": 3,
}
SPECIES_PENALTY = 10
# prioritizr's presolve check rejects costs, amounts and targets outside these limits.
PRESOLVE_MIN, PRESOLVE_MAX = 1e-6, 1e6
SCALING_NOTE = """\
Costs are those of the plan's units.gpkg divided by {cost_divisor:,.0f}.
A feature's amounts are in its amount_unit, divided by its amount_divisor: see features.csv.
Extrapolated cells count at the lower end of their 95% interval."""
PRIORITIZR_SCRIPT = """\
# The cheapest units that hold the target share of each species. Run it in this directory.
library(prioritizr)

units <- sf::read_sf("units.gpkg")
features <- read.csv("features.csv", encoding = "UTF-8")

p <- problem(units, features$name, cost_column = "cost") |>
  add_min_set_objective() |>
  add_relative_targets(features$prop) |>
  add_binary_decisions()
if (any(units$locked_in)) p <- add_locked_in_constraints(p, "locked_in")
if (any(units$locked_out)) p <- add_locked_out_constraints(p, "locked_out")

# The presolve check also rejects a single feature, or mostly empty units. Both are solvable.
amounts <- sf::st_drop_geometry(units)[features$name]
is_sparse <- nrow(features) == 1 || mean(rowSums(amounts) <= 1e-6) >= 0.5
sf::write_sf(solve(p, force = is_sparse), "solution.gpkg")
"""


def compute_border_lengths(shapes: gpd.GeoSeries) -> pd.DataFrame:
    """Return border lengths in `km` by `first` <= `second`. Equal indices are outer edges."""
    outlines = PolygonEdges.from_geometries(shapes.to_numpy())
    ends, polygon_index = outlines.get_endpoints(), outlines.polygon_index
    first, second = _find_shared_edges(ends)
    is_unpaired = np.ones(len(polygon_index), bool)
    is_unpaired[first] = is_unpaired[second] = False
    unpaired = np.flatnonzero(is_unpaired & (ends[:2] != ends[2:]).any(axis=0))
    edge, neighbor, fraction = _find_overlaps(
        ends[:, unpaired], TOLERANCE / get_metres_per_unit(shapes.crs)
    )
    edge, neighbor = unpaired[edge], unpaired[neighbor]
    outer = (1 - np.bincount(edge, fraction, len(polygon_index))[unpaired]).clip(0)
    is_first_of_pair = polygon_index[edge] < polygon_index[neighbor]
    between = polygon_index[first] != polygon_index[second]
    edges = np.r_[first[between], edge[is_first_of_pair], unpaired]
    others = polygon_index[np.r_[second[between], neighbor[is_first_of_pair], unpaired]]
    start, stop = (
        to_geocentric(Points(ends[x, edges], ends[x + 1, edges], shapes.crs)) for x in (0, 2)
    )
    km = np.linalg.norm(stop - start, axis=0) / 1000
    km *= np.r_[np.ones(between.sum()), fraction[is_first_of_pair], outer]
    pairs = {
        "first": np.minimum(polygon_index[edges], others),
        "second": np.maximum(polygon_index[edges], others),
    }
    lengths = pd.DataFrame(pairs).assign(km=km).groupby(["first", "second"], as_index=False).sum()
    return lengths[lengths["km"] > 5 * TOLERANCE / 1000]


def _find_shared_edges(ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of edges that run between the same two vertices in opposite directions."""
    order = np.lexsort((ends[1] + ends[3], ends[0] + ends[2]))
    ordered = ends[:, order]
    matches = np.flatnonzero((ordered[:, :-1] == ordered[[2, 3, 0, 1], 1:]).all(axis=0))
    matches = matches[np.diff(matches, prepend=-2) > 1]
    return order[matches], order[matches + 1]


def _find_overlaps(ends: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return pairs of collinear opposite edges, and the fraction of the first that overlaps."""
    low, high = np.minimum(ends[:2], ends[2:]), np.maximum(ends[:2], ends[2:])
    boxes = shapely.box(*(low - tolerance), *(high + tolerance))
    edge, other = shapely.STRtree(boxes).query(boxes)
    start, stop = ends[0] + 1j * ends[1], ends[2] + 1j * ends[3]
    # The other edge, where the first runs from 0 to 1 along the real axis.
    span = (stop - start)[edge]
    near, far = (stop[other] - start[edge]) / span, (start[other] - start[edge]) / span
    limits = np.array([near.real, far.real]).clip(0, 1)
    with np.errstate(all="ignore"):
        offsets = near.imag + (limits - near.real) * (far - near).imag / (far - near).real
    is_overlap = (limits[1] > limits[0]) & (np.abs(offsets * span) <= tolerance).all(axis=0)
    return edge[is_overlap], other[is_overlap], (limits[1] - limits[0])[is_overlap]


def make_ascii_names(species: Iterable[str]) -> dict[str, str]:
    """Distinct names in ASCII letters, digits and _, which R, Marxan and Zonation all take."""
    taken = {"id", "fid", "geom", "geometry", "cost", "locked_in", "locked_out", "protected", "na"}
    names = {}
    for original in species:
        letters = unicodedata.normalize("NFKD", original).encode("ascii", "ignore").decode().lower()
        stem = re.sub(r"[^a-z0-9]+", "_", letters).strip("_")[:60]
        unsafe = not re.match(r"[a-z]", stem) or re.fullmatch(r"con|prn|aux|nul|(com|lpt)\d", stem)
        stem = f"species_{stem}".strip("_") if unsafe else stem
        name = next(n for n in chain([stem], (f"{stem}_{k}" for k in count(2))) if n not in taken)
        taken.add(name)
        names[original] = name
    return names


def compute_divisor(largest: float, smallest: float = 1.0) -> float:
    """Return the power of 1,000 nearest 1 that brings both values within the presolve limits.

    If none does, `largest` takes precedence.
    """
    min_exponent = np.ceil(np.log10(max(largest, 1e-30) / PRESOLVE_MAX) / 3)
    max_exponent = np.ceil(np.log10(max(smallest, 1e-30) / PRESOLVE_MIN) / 3) - 1
    return float(1000 ** max(min_exponent, min(max_exponent, 0)))


@dataclass(frozen=True)
class Problem:
    """`amounts` has a column for each row of `species`, which is NaN for a unit off its map."""

    shapes: gpd.GeoSeries
    attributes: pd.DataFrame
    amounts: pd.DataFrame
    species: pd.DataFrame
    target: float

    @property
    def status(self) -> np.ndarray:
        protected = (
            self.attributes.get("protected_share", 0 * self.attributes["unit"])
            >= MIN_PROTECTED_FRACTION
        )
        is_unmapped = self.amounts.isna().all(axis=1)
        return np.select([protected, is_unmapped], [LOCKED_IN, LOCKED_OUT], FREE)

    @cached_property
    def features(self) -> pd.DataFrame:
        divisors = []
        for _, amounts in self.amounts.items():
            positive = amounts[amounts > 0]
            target = self.target * positive.sum()
            # Shares shrink with the number of units: keep 1% of the mean above PRESOLVE_MIN.
            smallest = min(target, positive.sum() / max(len(positive), 1) / 100) or 1.0
            divisors.append(compute_divisor(max([target, *positive.nlargest(1)]), smallest))
        ids = pd.DataFrame({"id": np.arange(1, len(divisors) + 1), "prop": self.target})
        return ids.join(_add_amount_unit(self.species, "km2")).assign(amount_divisor=divisors)

    @property
    def scaled_amounts(self) -> pd.DataFrame:
        return self.amounts / self.features["amount_divisor"].to_numpy()

    @property
    def cost_divisor(self) -> float:
        return compute_divisor(self.attributes["cost"].max())

    @property
    def scaled_costs(self) -> pd.Series:
        return self.attributes["cost"] / self.cost_divisor

    def _write_metadata(self, directory: Path) -> None:
        write_csv(self.features, directory / "features.csv")
        _write_lines(
            directory / "README.txt", [SCALING_NOTE.format(cost_divisor=self.cost_divisor)]
        )

    def write_marxan(self, directory: Path) -> None:
        ids, amounts = self.attributes["unit"].to_numpy(), self.scaled_amounts.to_numpy(np.float32)
        order = np.argsort(ids)
        row, column = np.nonzero(amounts[order] > 0)
        borders = compute_border_lengths(self.shapes)
        units = pd.DataFrame({"id": ids, "cost": self.scaled_costs, "status": self.status})
        tables = {
            "pu": units.iloc[order],
            "spec": self.features.assign(spf=SPECIES_PENALTY)[["id", "prop", "spf", "name"]],
            "puvspr": {
                "species": column + 1,
                "pu": ids[order][row],
                "amount": amounts[order][row, column],
            },
            "bound": {
                "id1": ids[borders["first"]],
                "id2": ids[borders["second"]],
                "boundary": borders["km"].to_numpy().round(5),
            },
        }
        for name in ("input", "output"):
            (directory / name).mkdir(parents=True)
        for name, table in tables.items():
            write_csv(pd.DataFrame(table), directory / "input" / f"{name}.dat")
        self._write_metadata(directory)
        _write_lines(directory / "input.dat", [f"{k} {v}" for k, v in MARXAN_OPTIONS.items()])
        _write_lines(
            directory / "output" / "README.txt", ["Marxan needs this directory for its results."]
        )

    def write_prioritizr(self, directory: Path) -> None:
        directory.mkdir()
        columns = {
            "id": self.attributes["unit"],
            "cost": self.scaled_costs,
            "locked_in": self.status == LOCKED_IN,
            "locked_out": self.status == LOCKED_OUT,
            **self.scaled_amounts.fillna(0),
        }
        write_polygons(
            gpd.GeoDataFrame(columns, geometry=self.shapes), PlanLayout(directory).unit_layer
        )
        self._write_metadata(directory)
        (directory / "problem.R").write_text(PRIORITIZR_SCRIPT, encoding="utf-8")


def write_zonation_feature(
    directory: Path, name: str, grid: Grid, amounts: np.ndarray, tags: Mapping[str, str]
) -> None:
    directory.mkdir(exist_ok=True)
    write_raster(directory / f"{name}.tif", grid, {name: amounts}, tags=dict(tags))


def write_zonation_settings(
    directory: Path, species: pd.DataFrame, grid: Grid, protected: np.ndarray | None
) -> None:
    """`protected` is each cell's protected fraction. The grid's mask covers every species."""
    names = species["name"]
    write_csv(_add_amount_unit(species, "occupancy"), directory / "features.csv")
    _write_lines(directory / "features.txt", ["weight filename", *(f"1 {n}.tif" for n in names)])
    settings, flags = ["feature list file = features.txt"], "-w"
    if protected is not None:
        levels = np.where(
            grid.mask, protected.reshape(grid.shape) >= MIN_PROTECTED_FRACTION, NO_MASK
        )
        with rasterio.open(
            directory / "protected.tif",
            "w",
            driver="GTiff",
            height=grid.shape[0],
            width=grid.shape[1],
            count=1,
            dtype="uint8",
            crs=grid.crs.to_wkt(),
            transform=grid.transform,
            nodata=NO_MASK,
            compress="deflate",
        ) as raster:
            raster.write(levels.astype(np.uint8), 1)
        settings, flags = [*settings, "hierarchic mask layer = protected.tif"], "-wh"
    _write_lines(directory / "settings.z5", settings)
    command = f"z5 {flags} --mode=CAZ2 settings.z5 output"
    _write_lines(directory / "README.txt", ["Run this here (on Linux, z5 is zonation5):", command])


def _add_amount_unit(species: pd.DataFrame, absolute_unit: str) -> pd.DataFrame:
    is_relative = species["occupancy_scale"] == "relative"
    return species.assign(amount_unit=np.where(is_relative, "share of total", absolute_unit))


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="ascii")
