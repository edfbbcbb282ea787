"""Reading a source of any format, for a project or as a table of one row a survey."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from isdm_gis.core.errors import InputError, add_error_context
from isdm_gis.core.progress import emit_notice, suppress_notices
from isdm_gis.geo.points import LONGITUDE_LATITUDE, Points
from isdm_gis.geo.settings import GridSettings
from isdm_gis.storage.cache import get_or_compute
from isdm_gis.surveys.io.columns import (
    RawTable,
    normalize_name,
    would_merge_labels,
)
from isdm_gis.surveys.io.coordinates import (
    explain_outside_region,
    find_coordinate_columns,
    read_points,
    validate_axis_order,
)
from isdm_gis.surveys.io.export import make_species_columns
from isdm_gis.surveys.io.tables import count_rows, open_table, read_chunks
from isdm_gis.surveys.operations.deduplicate import drop_duplicates
from isdm_gis.surveys.operations.thin import thin_survey
from isdm_gis.surveys.readers.tabular.reader import count_records, read_table_source
from isdm_gis.surveys.seasons import validate_seasons
from isdm_gis.surveys.settings import (
    FORMATS,
    BbsSettings,
    EbirdSettings,
    GbifSettings,
    SurveySettings,
    TableSettings,
)
from isdm_gis.surveys.table import COUNT_SUFFIX, SurveyTable, validate_missing_fraction

if TYPE_CHECKING:
    from isdm_gis.geo.grid import Grid
    from isdm_gis.geo.vector.source import Features


def read_sources(
    sources: Mapping[str, SurveySettings],
    species: Sequence[str],
    columns: Mapping[str, Collection[str]],
    *,
    grid: Grid | None,
    within_grid: Collection[str],
    need_places: bool,
    seed: int | None,
    categorical: Collection[str] = (),
    groups: Collection[str] = (),
    check_record_count: Callable[[str, int], None] | None = None,
) -> dict[str, SurveyTable]:
    """Read, filter and thin every source, counting once any survey that two of them hold.

    `columns` lists the columns that the model needs of each source. The sources in `within_grid`
    lose their records outside the grid's region. Coordinates are optional for the other tables,
    unless `need_places` is true or they are to be thinned. With no `seed`, thinning is left to
    `thin_survey`, so that records can be held out first. `categorical` names the columns that
    are classes, and `groups` those that are always text. `check_record_count` takes a source's
    name and a record count, and raises InputError if that is too large.
    """
    open_once = cache(open_table)
    tables = {}
    for name, settings in sources.items():
        region = grid if name in within_grid else None
        needed = need_places or region is not None or settings.needs_places
        with add_error_context(f"source '{name}'"):
            if isinstance(settings, TableSettings):
                request = _TableRequest(
                    name, settings, species, columns.get(name, ()), grid, region, needed
                )
                if check_record_count and settings.thin is None:
                    request.check_size(partial(check_record_count, name))
                tables[name] = request.read(open_once(settings.path, settings.layer))
            else:
                basis = name, settings.model_copy(update={"thin": None}), species
                table = get_or_compute(
                    "download", basis, partial(read_download, *basis), contains_records=True
                )
                tables[name] = _clip_to_grid(
                    _add_sites(drop_incomplete_records(table, settings, needed), settings), region
                )
    validate_axis_order({name: t.points for name, t in tables.items() if t.points is not None})
    tables = _parse_covariates(drop_duplicates(tables, sources), columns, categorical, groups)
    for name, settings in sources.items():
        if settings.thin and seed is not None:
            with add_error_context(f"source '{name}'"):
                tables[name] = thin_survey(tables[name], settings.thin, seed)
    return tables


@dataclass(frozen=True)
class _TableRequest:
    """How one table source is read. `region` is the grid, if it clips the source."""

    name: str
    settings: TableSettings
    species: Sequence[str]
    columns: Collection[str]
    grid: Grid | None
    region: Grid | None
    need_places: bool

    def read(self, raw: RawTable) -> SurveyTable:
        settings = self.settings
        table = read_table_source(self.name, raw, settings, self.species, self.columns)
        table = _add_points(table, settings, self.grid, self.need_places)
        table = _add_sites(drop_incomplete_records(table, settings, self.need_places), settings)
        return _clip_to_grid(table, self.region)

    def check_size(self, check: Callable[[int], None]) -> None:
        """Call `check` with growing lower bounds of the record count, reading chunk by chunk.

        A table is read here only if it could exceed the limit.
        """
        settings = self.settings
        row_count = count_rows(settings.path, settings.layer)
        is_unfiltered = settings.is_unfiltered and self.region is None
        if is_unfiltered:
            check(row_count)
        with suppress(InputError):
            return check(row_count * max(len(settings.detections or settings.counts), 1))
        count, keys = 0, [np.empty(0, np.uint64)]
        for chunk in read_chunks(settings.path, settings.layer):
            # A chunk may hold no valid record. The full read reports any other error.
            with suppress(InputError), suppress_notices():
                if is_unfiltered:
                    count += count_records(chunk, settings, self.columns)
                elif settings.survey:
                    # The rows of one survey may lie in several chunks.
                    keys.append(self.read(chunk).raw.hash_rows(settings.survey))
                    count += len(keys[-1])
                elif (table := self.read(chunk)).species:
                    count += len(table)
            if settings.survey:
                with suppress(InputError):
                    check(count)
                    continue
                keys = [pd.unique(np.concatenate(keys))]
                count = len(keys[0])
            check(count)
        return None


def read_download(name: str, settings: SurveySettings, species: Sequence[str]) -> SurveyTable:
    # Each reader is imported on use: tables need none of their libraries.
    if isinstance(settings, EbirdSettings):
        from isdm_gis.surveys.readers.ebird.reader import read_ebird

        return read_ebird(name, settings, species)
    if isinstance(settings, BbsSettings):
        from isdm_gis.surveys.readers.bbs.reader import read_bbs

        return read_bbs(name, settings, species)
    assert isinstance(settings, GbifSettings)
    from isdm_gis.surveys.readers.gbif import read_gbif

    return read_gbif(name, settings, species)


def _add_points(
    survey: SurveyTable, settings: TableSettings, grid: Grid | None, needed: bool
) -> SurveyTable:
    local = grid.crs if grid and grid.crs.is_engineering else None
    stated = settings.x or settings.y or settings.crs
    try:
        points = read_points(survey.raw, settings.x, settings.y, settings.crs or local)
    except InputError:
        if needed or stated:
            raise
        with suppress(InputError):  # a table with no such columns needs no remark
            find_coordinate_columns(survey.raw)
            # Notices reach shareable reports, so the error, which quotes a record, is omitted.
            emit_notice(
                f"{survey.raw.path.name}: its coordinates cannot be read, and are ignored because "
                "the model needs none. To use them, give x, y and crs."
            )
        return survey
    return replace(survey, points=points)


def drop_incomplete_records(
    survey: SurveyTable, settings: SurveySettings, need_places: bool
) -> SurveyTable:
    """Drop the visits that were not made, then the records with no site or no point."""
    if survey.outcomes:
        made = np.any([outcome.trials > 0 for outcome in survey.outcomes.values()], axis=0)
        survey = survey.drop(~made, *survey.no_trial_reason) if made.any() else survey
    missing = {name: survey.raw.blank(name) for name in settings.site}
    if (
        (missing or survey.site is not None)
        and not survey.single_season
        and survey.raw.find("year")
    ):
        missing["year"] = survey.raw.blank("year")
    if need_places and survey.points is not None:
        missing["coordinates"] = np.isnan(survey.points.x)
    validate_missing_fraction(missing, settings.max_missing, survey.raw, {})
    return survey.drop_each({("missing", f"no value for {k}"): v for k, v in missing.items()})


def _add_sites(survey: SurveyTable, settings: SurveySettings) -> SurveyTable:
    site = survey.raw.codes(settings.site) if settings.site else survey.site
    if settings.site and site is not None:
        validate_seasons(survey, site)
    return replace(survey, site=site, site_columns=settings.site, max_missing=settings.max_missing)


def _clip_to_grid(survey: SurveyTable, grid: Grid | None) -> SurveyTable:
    if grid is None:
        return survey
    assert survey.points is not None
    outside = grid.find_cells(survey.points) < 0
    hint = explain_outside_region(survey.points, grid) if outside.all() else ""
    return survey.drop(outside, "region", "outside the region", hint)


def _parse_covariates(
    tables: Mapping[str, SurveyTable],
    columns: Mapping[str, Collection[str]],
    categorical: Collection[str],
    groups: Collection[str],
) -> dict[str, SurveyTable]:
    """Fill `covariates`. Classes stay text in all sources if numbers would merge any two."""
    as_text = set(groups)
    for column in categorical:
        holders = [table.raw for name, table in tables.items() if column in columns.get(name, ())]
        texts = [raw.text(column).dropna().unique() for raw in holders if raw.find(column)]
        if would_merge_labels({label for labels in texts for label in labels}):
            as_text.add(column)
    parsed = {}
    for name, table in tables.items():
        raw = table.raw
        with add_error_context(f"source '{name}'"):
            values = {
                column: (raw.class_labels if column in as_text else raw.values)(column).array
                for column in [*columns.get(name, ()), *["year"] * bool(raw.find("year"))]
            }
        parsed[name] = replace(table, covariates=pd.DataFrame(values, raw.data.index))
    return parsed


def import_download(
    kind: str, species: str | Sequence[str], keys: Mapping[str, Any]
) -> tuple[pd.DataFrame, SurveyTable]:
    """Read a source with these keys of a project file, and `within` and `bounds`."""
    species = list(dict.fromkeys([species] if isinstance(species, str) else species))
    provided = {key: value for key, value in keys.items() if value is not None}
    within, bounds = provided.pop("within", None), provided.pop("bounds", None)
    region = _read_region(Path(within)) if within else None
    bounds = GridSettings.parse({"bounds": bounds}).bounds if bounds else None
    if not species or not all(map(str.strip, species)):
        raise InputError("a species has no name. Name at least one, such as 'Wood Thrush'.")
    # Listing every species under `names` makes an absent one an error, not a notice.
    provided["names"] = {species_name: species_name for species_name in species} | dict(
        provided.get("names", {})
    )
    settings = FORMATS[kind].parse(provided)
    survey = drop_incomplete_records(
        read_download(kind, settings, species), settings, need_places=True
    )
    assert survey.points is not None
    inside = _is_in_bounds(survey.points, bounds) if bounds else np.ones(len(survey), bool)
    if region:
        inside &= _is_in_polygons(survey.points, region)
    hint = "Check that the region overlaps the download, and gives longitude first."
    survey = survey.drop(~inside, "region", "outside the region", hint)

    for species_name, outcome in survey.outcomes.items():
        if not outcome.detections.any():
            emit_notice(
                f"{species_name} was detected on none of the {len(survey):,} surveys that are left."
            )
    results = make_species_columns(survey.outcomes)
    taken = [*survey.raw.data.columns, "geometry"]
    for name in [
        spelling
        for species_name in species
        for spelling in (species_name, species_name + COUNT_SUFFIX)
    ]:
        if normalize_name(name) in map(normalize_name, taken):
            raise InputError(
                f"the layer would have two columns called '{name}'. Rename the species."
            )
        taken.append(name)
    cells = survey.raw.data.reset_index(drop=True)
    return pd.concat([cells, pd.DataFrame(results, copy=False)], axis=1), survey


def _read_region(path: Path) -> Features:
    from isdm_gis.geo.vector.source import FeatureFile

    return FeatureFile.from_path(path, None, None).read_polygons()


def _is_in_bounds(points: Points, bounds: Sequence[float]) -> np.ndarray:
    west, south, east, north = bounds
    degrees = points.to_crs(LONGITUDE_LATITUDE)
    width = east - west if east > west else east - west + 360
    return ((degrees.x - west) % 360 <= width) & (degrees.y >= south) & (degrees.y <= north)


def _is_in_polygons(points: Points, region: Features) -> np.ndarray:
    import shapely

    shape = shapely.union_all(shapely.make_valid(region.geometries))
    shapely.prepare(shape)
    moved = points.to_crs(region.crs)
    return shapely.intersects_xy(shape, moved.x, moved.y)
