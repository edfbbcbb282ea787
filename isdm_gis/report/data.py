"""A report's inputs: a run's summaries, tables and rasters, and never its records."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import rasterio
from pyproj import CRS
from rasterio.errors import RasterioIOError

from isdm_gis.core.errors import InputError
from isdm_gis.covariates.years import format_years
from isdm_gis.geo.geodesy import GroundScale
from isdm_gis.geo.points import Extent, Points
from isdm_gis.planning.results import SpeciesResults, StoredPlan
from isdm_gis.planning.summary import RunSummary
from isdm_gis.storage.atomic import compute_checksum, is_unmodified_output
from isdm_gis.storage.layout import OutputLayout

MAX_SIDE_PIXELS = 1200
TEXT_COLUMNS = ("species", "source", "step", "reason", "part", "term", "covariate")
SCORE_COLUMNS = "species", "source", "held_out", "records", "detected", "expected", "auc", "auc_se"
CURVE_COLUMNS = (
    *("species", "source", "records", "effective_records"),
    *("predicted", "observed", "lower", "upper"),
)


@dataclass(frozen=True)
class RasterBand:
    """A band with north up, cropped to its values, and subsampled to LONGEST_SIDE pixels."""

    values: np.ndarray
    window: tuple[slice, slice]
    extent: Extent
    size_km: tuple[float, float]  # across and down, through its middle

    @classmethod
    def read(cls, path: Path, index: int = 1, like: RasterBand | None = None) -> Self:
        """`like` is another raster of the same grid, whose window is used."""
        try:
            with rasterio.open(path) as raster:
                step = -(-max(raster.shape) // MAX_SIDE_PIXELS)
                values = raster.read(index, out_shape=tuple(-(-n // step) for n in raster.shape))
                crs, (west, south, east, north) = CRS.from_user_input(raster.crs), raster.bounds
        except RasterioIOError:
            raise InputError(f"{path} is missing or damaged. Run it again.") from None
        values = values[:: 1 if north > south else -1, :: 1 if east > west else -1]
        if like:
            return cls(values[like.window], like.window, like.extent, like.size_km)
        is_valid = ~np.isnan(values)
        rows, columns = (_find_span(is_valid.any(axis=axis)) for axis in (1, 0))
        x = np.linspace(min(west, east), max(west, east), values.shape[1] + 1)[
            [columns.start, columns.stop]
        ]
        y = np.linspace(max(south, north), min(south, north), len(values) + 1)[
            [rows.stop, rows.start]
        ]
        scale = GroundScale.from_points(Points(x.mean(keepdims=True), y.mean(keepdims=True), crs))
        size = np.ptp(x) * scale.along_per_x[0] / 1000, np.ptp(y) * scale.across_per_y[0] / 1000
        return cls(
            values[rows, columns], (rows, columns), Extent(x[0], y[0], x[1], y[1], crs), size
        )

    @property
    def largest(self) -> float:
        return float(np.nanmax(np.abs(self.values), initial=0))


def _find_span(mask: np.ndarray) -> slice:
    return slice(int(mask.argmax()), len(mask) - int(mask[::-1].argmax()))


@dataclass(frozen=True)
class ReportData:
    """One species' results. `plan` is None unless it was made from this fit."""

    species: SpeciesResults
    plan: StoredPlan | None

    @property
    def summary(self) -> RunSummary:
        return self.species.summary

    @property
    def settings(self) -> dict[str, Any]:
        return self.summary.provenance.settings

    @property
    def _output(self) -> OutputLayout:
        return OutputLayout(self.species.layout.root.parent)

    @cached_property
    def occupancy(self) -> RasterBand | None:
        path = self.species.layout.get_raster("occupancy")
        return RasterBand.read(path) if self.summary.mapped else None

    @cached_property
    def survey_distance(self) -> RasterBand | None:
        path = self.species.layout.get_raster("extrapolation")
        return RasterBand.read(path, 2, like=self.occupancy) if self.occupancy else None

    @cached_property
    def scores(self) -> pd.DataFrame:
        return self._read_species_rows(self._output.validation, SCORE_COLUMNS)

    @cached_property
    def calibration(self) -> pd.DataFrame:
        return self._read_species_rows(self._output.calibration, CURVE_COLUMNS)

    @cached_property
    def covariates(self) -> pd.DataFrame:
        files = self.species.layout.covariate_table, self._output.covariate_table
        path = next(filter(Path.is_file, files), None)
        return read_csv(path, ["covariate"]) if path else pd.DataFrame(columns=["covariate"])

    def describe_years(self) -> str:
        """State the years of each source's records, and whether the model pools them."""
        metadata, years = self.species.fit.metadata, defaultdict[str, set[Any]](set)
        for batch in metadata.batches:
            observation = (
                self.settings.get("sources", {}).get(batch.source, {}).get("observation", {})
            )
            is_historic = (batch.year or 0) < observation.get("split_year", 0)
            role = observation.get("historic_role") if is_historic else None
            if (role or observation.get("role")) != "excluded":
                years[batch.source] |= {batch.year} - {None}
        text = "; ".join(f"{name}, {format_years(years[name]) or 'not given'}" for name in years)
        is_pooled = len(set().union(*years.values())) > 1 and "year" not in metadata.covariates
        note = " These years are pooled: the estimates are not of any one year." * is_pooled
        if metadata.years:
            note = f" The maps are of {metadata.map_year}." * self.summary.mapped
        elif is_pooled and metadata.map_year:
            note = f" Records take their year's covariates, and maps those of {metadata.map_year}."
        return f"Years of the records: {text}.{note}"

    def list_dependencies(self) -> list[Any]:
        """List all that the report depends on, for its cache key."""
        layout, name, plan = self.species.layout, self.species.name, self.plan
        files = sorted(filter(Path.is_file, layout.root.rglob("[!.]*")))
        inputs = [
            file for file in files if file.name not in (layout.report.name, layout.slide.name)
        ]
        return [
            layout.root.name,
            [(str(file.relative_to(layout.root)), compute_checksum(file)) for file in inputs],
            [table.to_csv() for table in (self.scores, self.calibration, self.covariates)],
            plan and [plan.record.settings, plan.get_totals(name)],
            plan and [plan.layout.get_ranges(name).root, plan.record.notices],
        ]

    def _read_species_rows(self, path: Path, columns: Sequence[str]) -> pd.DataFrame:
        if not is_unmodified_output(path):  # an edited file stays when its fit is replaced
            return pd.DataFrame(columns=list(columns))
        table = read_csv(path, columns)
        return table[table["species"] == self.species.name]


def read_csv(path: Path, columns: Sequence[str] = ()) -> pd.DataFrame:
    """A table that isdm wrote, without the ' that keeps a spreadsheet from running text."""
    try:
        text = dict.fromkeys(TEXT_COLUMNS, str)
        table = pd.read_csv(path, dtype=text, keep_default_na=False, na_values=[""])
    except OSError, ValueError:
        table = None
    if table is None or not set(columns) <= set(table.columns):
        raise InputError(f"{path} is missing, or is no longer as isdm wrote it. Run it again.")
    for name in table.columns.intersection(TEXT_COLUMNS):
        table[name] = table[name].fillna("").str.replace(r"^'(?=[=@+\-\t\r])", "", regex=True)
    return table
