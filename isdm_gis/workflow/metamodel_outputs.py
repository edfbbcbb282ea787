"""Maps, tables and figures that compare a species' integrated and naive models.

Matplotlib is imported only when a figure is drawn.
"""

from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from isdm_gis.fit.predict import response
from isdm_gis.fit.range_size import RangeSize
from isdm_gis.fit.rasters import write_difference
from isdm_gis.fit.summaries import INTERVAL, SUFFIXES
from isdm_gis.model.formula import YEAR
from isdm_gis.model.variables import compute_typical_values
from isdm_gis.modeling.fits import INTEGRATED, NAIVE, ModelFits
from isdm_gis.modeling.model import Model
from isdm_gis.storage.layout import ModelLayout
from isdm_gis.storage.tables import write_csv
from isdm_gis.submodels.experiment import Experiment

if TYPE_CHECKING:
    from isdm_gis.report.figures import OwnCurve

PRESENT = "present"
DRAWS_FOR_RANGES = 1000
POINTS_ON_CURVE, POINTS_ON_SURFACE = 101, 41
MOST_CURVES = 12


def write_differences(
    prepared: Model,
    models: ModelFits,
    scenario: str | None,
    maps: xr.Dataset,
    naive_maps: xr.Dataset,
    layout: ModelLayout,
) -> None:
    """For one date: the change in SD, and each sub-model's disagreement with the naive model."""
    assert models.naive is not None
    submodels, lookup = prepared.metamodel(scenario).submodels, prepared.extractors[scenario]
    if submodels:
        change = (maps["occupancy_sd"] - naive_maps["occupancy_sd"]).to_numpy()
        write_difference(
            layout.get_raster("sd_change"), "integrated SD less naive SD", change, maps
        )
    for one in submodels:
        if one.covers_scenario(scenario):
            found = one.disagreement(
                models.naive.fitted.fit, naive_maps["occupancy"].to_numpy(), lookup
            )
            path = layout.get_disagreement(one.name)
            write_difference(path, f"{one.name} less naive occupancy", found, naive_maps)


def write_comparisons(models: ModelFits, layout: ModelLayout) -> None:
    shown, tables, by_weight = ["mean", "sd", "lower", "upper"], {}, {}
    for label, model in models.iterate_labelled():
        fit = model.fitted.fit
        if fit.converged:
            table = fit.coefficients().set_index(["part", "term"])[shown]
            tables[label] = table.drop(index=list(fit.metadata.submodels), errors="ignore")
        if model.by_weight is not None:
            by_weight[label] = model.by_weight
    if tables:
        beside = pd.concat([one.add_prefix(f"{label} ") for label, one in tables.items()], axis=1)
        write_csv(beside.reset_index(), layout.compared_coefficients)
    if by_weight:
        table = pd.concat(by_weight, names=["model", None]).droplevel(1).reset_index()
        write_csv(table, layout.weights)


def range_table(prepared: Model, models: ModelFits) -> pd.DataFrame:
    """Each model's range at each date. A change takes one fit for both of its dates."""
    grid = prepared.rasters.grid
    assert grid is not None

    @cache
    def size(label: str, scenario: str | None) -> RangeSize:
        tiles = fits[label].cell_draws(prepared.extractors[scenario].stack, most=DRAWS_FOR_RANGES)
        return RangeSize.from_tiles(tiles, grid)

    fits = models.get_converged_fits()
    rows = []
    for label, fit in fits.items():
        own = [name for name, model in models.scenarios.items() if model.fitted.fit is fit]
        for scenario in prepared.extractors if label in (NAIVE, INTEGRATED) else [None, *own]:
            found = size(label, scenario).quantities()
            found |= size(label, scenario).change_from(size(label, None)) if scenario else {}
            for quantity, draws in found.items():
                if fit.metadata.relative_reason and quantity.endswith("_km2"):
                    continue
                figures = draws.mean(), draws.std(ddof=1), *np.quantile(draws, INTERVAL)
                rows.append((label, scenario or PRESENT, quantity, *figures))
    columns = ["model", "scenario", "quantity", "mean", "sd", "lower", "upper"]
    return pd.DataFrame(rows, columns=columns)


def draw_figures(prepared: Model, models: ModelFits, layout: ModelLayout) -> None:
    from isdm_gis.report.figures import response_figure, surface_figure, weights_figure

    fits = models.get_converged_fits()
    weights = {
        label: one.by_weight
        for label, one in models.iterate_labelled()
        if one.by_weight is not None
    }
    layout.figures.mkdir(exist_ok=True)
    if weights:
        chosen = {one.name: one.settings.weight for one in prepared.submodels}
        weights_figure(weights, chosen).savefig(layout.get_figure("weights"))
    if not fits:
        return
    about = next(iter(fits.values())).metadata
    experiments = [one for one in prepared.submodels if isinstance(one, Experiment)]
    varied = [name for one in experiments for name in one.curve.treatments]
    amounts = [name for name in about.covariates if name not in about.levels and name != YEAR]
    amounts.sort(key=lambda name: name not in varied)
    surveyed = {name: tuple(about.surveyed.quantiles[name][[0, -1]]) for name in amounts}
    # Held as in the experiments, so that their own curves can be read beside the models'.
    at = {n: v for one in experiments for n, v in one.settings.at.items() if n in about.covariates}

    def responses(names: tuple[str, ...], points: int) -> dict[str, xr.Dataset]:
        axes = {name: np.linspace(*_span(name, surveyed[name], prepared), points) for name in names}
        return {
            label: response(fit.metadata, fit.get_state(), axes, at) for label, fit in fits.items()
        }

    if amounts:
        curves = {name: responses((name,), POINTS_ON_CURVE) for name in amounts[:MOST_CURVES]}
        own = {name: list(_own_curves(name, experiments)) for name in curves}
        response_figure(curves, surveyed, own).savefig(layout.get_figure("response"))
    if len(pair := prepared.project.metamodel.surface or tuple(amounts[:2])) == 2:
        figure = surface_figure(responses(pair, POINTS_ON_SURFACE), {n: surveyed[n] for n in pair})
        figure.savefig(layout.get_figure("surface"))


def _span(name: str, surveyed: tuple, prepared: Model) -> tuple[float, float]:
    """Over the surveys, the sub-models, and the maps of every date."""
    columns = [
        surveyed,
        *(one.covariates[name] for one in prepared.submodels if name in one.covariates),
    ]
    if prepared.naive.mappable:
        columns += [
            one.stack[name] for one in prepared.extractors.values() if one.stack is not None
        ]
    ends = [end(np.asarray(one, float)) for one in columns for end in (np.nanmin, np.nanmax)]
    return min(ends), max(ends)


def _own_curves(name: str, experiments: list[Experiment]) -> Iterator[OwnCurve]:
    from isdm_gis.report.figures import OwnCurve

    for one in experiments:
        treatments = one.curve.treatments
        if name in treatments:
            along = np.linspace(treatments[name].min(), treatments[name].max(), POINTS_ON_CURVE)
            table = pd.DataFrame(
                compute_typical_values(treatments, one.curve.design.levels) | {name: along}
            )
            rows = zip(SUFFIXES, one.occupancy(table), strict=True)
            curve = xr.Dataset({f"occupancy{end}": (name, row) for end, row in rows}, {name: along})
            points = treatments[name].to_numpy(), one.curve.probability
            yield OwnCurve(one.name, curve, points if treatments.shape[1] == 1 else None)
