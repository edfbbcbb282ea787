"""Sources used as covariates: counts near each site and cell, and their block averages."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from pyproj import CRS

from isdm_gis.core.progress import emit_notice
from isdm_gis.geo.geodesy import get_metres_per_unit
from isdm_gis.geo.points import Points
from isdm_gis.model.coarse import PRIVACY_BLOCK_KM
from isdm_gis.model.data import SourceData
from isdm_gis.model.predictor import LinearPredictor
from isdm_gis.model.settings import ModelSettings
from isdm_gis.model.terms.linear import Signed
from isdm_gis.modeling.inputs import HISTORIC, Rasters, SourceSubset
from isdm_gis.storage.atomic import to_directory_name

BLOCK_METRES = PRIVACY_BLOCK_KM * 1000
POINTS_PER_SIDE = 16
BLOCKS_PER_BATCH = 16_384
SIGNS: dict[str, Literal[-1, 1]] = {"birds": 1, "checklists": -1}


def centre_in_blocks(records: Points, projected_crs: CRS) -> Points:
    """Translate each block's records so that their centroid is the block's centre.

    Otherwise the share of a record's circle in each adjacent block would give its coordinates.
    """
    points = records.to_metres(projected_crs) / BLOCK_METRES
    blocks = np.floor(points)
    centroids = pd.DataFrame(points).groupby(list(blocks.T)).transform("mean").to_numpy()
    return _convert_to_points(points - centroids + blocks + 0.5, projected_crs)


def average_over_blocks(
    compute_sums: Callable[[Points], dict[str, np.ndarray]],
    cells: Points,
    projected_crs: CRS,
    *,
    log_scale: bool,
) -> dict[str, np.ndarray]:
    """For each of `cells`, the mean of `compute_sums` over a lattice in the cell's block.

    `log_scale` averages log1p of the sums, which preserves the block's mean logit in that form.
    """
    block_keys = cells.to_metres(projected_crs) // BLOCK_METRES @ [1, 1j]
    block_index, blocks = pd.factorize(block_keys, use_na_sentinel=False)
    offsets = (np.arange(POINTS_PER_SIDE) + 0.5) / POINTS_PER_SIDE
    lattice = (offsets[:, None] + 1j * offsets).ravel()
    means: dict[str, list[np.ndarray]] = {}
    for start in range(0, len(blocks), BLOCKS_PER_BATCH):
        points = (blocks[start : start + BLOCKS_PER_BATCH, None] + lattice).ravel()
        places = _convert_to_points(np.column_stack([points.real, points.imag]), projected_crs)
        for name, sums in compute_sums(places).items():
            rows = sums.reshape(-1, len(lattice))
            mean = np.expm1(np.log1p(rows).mean(axis=1)) if log_scale else rows.mean(axis=1)
            means.setdefault(name, []).append(mean)
    return {name: np.concatenate(batches)[block_index] for name, batches in means.items()}


def _convert_to_points(block_coordinates: np.ndarray, projected_crs: CRS) -> Points:
    x, y = block_coordinates.T * (BLOCK_METRES / get_metres_per_unit(projected_crs))
    return Points(x=x, y=y, crs=projected_crs)


@dataclass(frozen=True)
class SurveyCovariates:
    """`groups` has each source by itself, and the historic parts of all sources as one."""

    species: str
    settings: ModelSettings
    groups: Mapping[str, Sequence[SourceSubset]]

    @classmethod
    def from_subsets(
        cls, species: str, settings: ModelSettings, subsets: Sequence[SourceSubset]
    ) -> Self:
        groups: dict[str, list[SourceSubset]] = {}
        for subset in subsets:
            groups.setdefault(
                HISTORIC if subset.historic else to_directory_name(subset.name), []
            ).append(subset)
        return cls(species, settings, groups)

    def around(self, points: Points, block_crs: CRS | None = None) -> dict[str, np.ndarray]:
        """With `block_crs`, each block's records are first centred in that block."""
        from isdm_gis.surveys.operations.aggregate import RecordSums

        sums: dict[str, Any] = {}
        for group, subsets in self.groups.items():
            for subset in subsets:
                survey = subset.survey
                assert survey.points is not None
                outcome = survey.outcomes[self.species]
                used = np.flatnonzero(outcome.usable)
                records = survey.points[used]
                if block_crs:
                    records = centre_in_blocks(records, block_crs)
                record_sums = RecordSums.from_outcomes(records, {"its": outcome[used]})
                totals = record_sums.around(points, self.settings.summary_radius)
                # Without absences, the checklists would only repeat the birds.
                checklists = (
                    0 * totals["checklists"] if survey.presence_only else totals["checklists"]
                )
                for kind, values in zip(SIGNS, (totals["its birds"], checklists), strict=True):
                    sums[f"{group}_{kind}"] = sums.get(f"{group}_{kind}", 0.0) + values
        return sums

    def add_to_sites(self, source: SourceData, points: Points | None) -> SourceData:
        if not self.groups:
            return source
        assert points is not None
        return replace(source, sites=source.sites.assign(**self.around(points)))

    def add_to_rasters(self, rasters: Rasters, block_crs: CRS | None) -> Rasters:
        """With a layer for each summary, which scenarios keep as it is.

        The layers are averages over the 10-km blocks of `block_crs`. With None they are exact,
        and reveal record locations.
        """
        if not self.groups or rasters.grid is None or rasters.stack is None:
            return rasters
        grid, layers = rasters.grid, {}
        centres = grid.get_cell_centres(np.flatnonzero(grid.mask))
        if block_crs:
            by_name = average_over_blocks(
                lambda points: self.around(points, block_crs),
                centres,
                block_crs,
                log_scale=self.settings.summary_form == "log",
            )
        else:
            by_name = self.around(centres)
        for name, sums in by_name.items():
            layers[name] = ("y", "x"), np.full(grid.shape, np.nan, np.float32)
            layers[name][1][grid.mask] = sums
        scenarios = {name: stack.assign(layers) for name, stack in rasters.scenarios.items()}
        return Rasters(grid, rasters.stack.assign(layers), scenarios)

    def add_to_predictor(
        self, design: LinearPredictor, sources: Sequence[SourceData]
    ) -> LinearPredictor:
        sites = pd.concat([source.visited for source in sources]) if self.groups else pd.DataFrame()
        for group in self.groups:
            for kind, sign in SIGNS.items():
                name = f"{group}_{kind}"
                if sites[name].nunique() == 1:
                    emit_notice(
                        f"{self.species}: {name} is the same at every site, so it is left out."
                    )
                    continue
                text = f"log1p(`{name}`)" if self.settings.summary_form == "log" else f"`{name}`"
                term = Signed.from_expression(text, sign, sites)
                design = design.replace_terms([*design.terms, term], [name])
        return design

    @property
    def recipes(self) -> dict[str, dict[str, Any]]:
        """As a fit stores them."""
        how = {"radius": self.settings.summary_radius, "sample": "point"}
        return {
            f"{group}_{kind}": {"summary_of": [subset.name for subset in subsets], **how}
            for group, subsets in self.groups.items()
            for kind in SIGNS
        }
