"""A report's maps. A cell is a pixel, which is many times faster than drawing a figure."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image, ImageColor

from isdm_gis.planning.results import CHANGE_CLASSES, CLASS_COLOURS, RANGE_CLASSES, StoredPlan
from isdm_gis.report.data import RasterBand, ReportData
from isdm_gis.report.formatting import make_data_url, make_ticks, round_down
from isdm_gis.report.verdict import compute_far_km
from isdm_gis.storage.layout import ModelLayout
from isdm_gis.storage.styles import MAGMA, RED_TO_BLUE, VIRIDIS, round_up

SHADES = 255
EXTRAPOLATION = {"far outside": "#8c2d04", "just outside": "#fe9929", "within": "#dde6ec"}
DISTANCES = ("#dde6ec", "#9ebcda", "#8c6bb1", "#4d004b")
FAR_OUTSIDE = -10  # MESS, which is a percentage of the surveyed range


@dataclass(frozen=True)
class MapImage:
    """A ramp has `marks`, as (position from 0 to 1, label). Classes have a label per colour."""

    title: str
    note: str
    image: Image.Image
    size_km: tuple[float, float]
    colours: Sequence[str]
    marks: Sequence[tuple[float, str]] = ()
    classes: Sequence[str] = ()

    @classmethod
    def ramp(
        cls,
        title: str,
        note: str,
        band: RasterBand,
        limits: tuple[float, float],
        colours: Sequence[str],
    ) -> Self:
        low, high = limits if limits[1] > limits[0] else (limits[0], limits[0] + 1)
        codes = ((band.values - low) / (high - low)).clip(0, 1) * (SHADES - 1)
        marks = [
            ((position - low) / (high - low), label) for position, label in make_ticks(low, high)
        ]
        image = _make_paletted_image(codes.round(), interpolate_colours(colours, SHADES))
        return cls(title, note, image, band.size_km, colours, marks)

    @classmethod
    def classed(
        cls,
        title: str,
        note: str,
        band: RasterBand,
        edges: Sequence[float],
        colours: Mapping[str, str],
    ) -> Self:
        """`colours` is by label. A class runs from its edge up to the next."""
        codes = np.digitize(band.values, np.array(edges, np.float32)) + 0 * band.values
        palette = list(colours.values())
        image = _make_paletted_image(codes, interpolate_colours(palette, len(palette)))
        return cls(title, note, image, band.size_km, palette, classes=list(colours))

    @property
    def aspect(self) -> float:
        return self.size_km[0] / self.size_km[1]

    @property
    def scale_bar(self) -> tuple[float, str]:
        """A round distance, as a fraction of the width and as a label."""
        km = round_down(self.size_km[0] / 5)
        return km / self.size_km[0], f"{km:,g} km" if km >= 1 else f"{km * 1000:g} m"

    def to_data_url(self) -> str:
        buffer = io.BytesIO()
        self.image.save(buffer, "png", compress_level=3)
        return make_data_url(buffer.getvalue())


def interpolate_colours(colours: Sequence[str], count: int) -> np.ndarray:
    """`count` even steps through the colours, as (count, 3) bytes."""
    stops = np.array([ImageColor.getrgb(colour) for colour in colours])
    position = np.linspace(0, len(stops) - 1, count)
    channels = [np.interp(position, np.arange(len(stops)), channel) for channel in stops.T]
    return np.column_stack(channels).round().astype(np.uint8)


def _make_paletted_image(codes: np.ndarray, palette: np.ndarray) -> Image.Image:
    image = Image.fromarray(np.nan_to_num(codes + 1).astype(np.uint8))
    image.putpalette(b"\xff\xff\xff" + palette.tobytes())
    image.info["transparency"] = 0
    return image


@dataclass(frozen=True)
class MapPanels:
    """A mapped species' maps, by name. All its occupancy maps share one scale."""

    data: ReportData

    @cached_property
    def present(self) -> dict[str, MapImage]:
        layout, distance = self.data.species.layout, self.data.survey_distance
        maps = self._draw_main_maps(layout)
        for end in ("lower", "upper"):
            note = f"The {end} end of each cell's 95% interval."
            maps[end] = self._draw_occupancy(
                f"{end.capitalize()} bound", note, layout.get_raster(f"occupancy_{end}")
            )
        maps["extrapolation"] = maps.pop("extrapolation")
        if distance and not np.isnan(distance.values).all():
            edges = [times * compute_far_km(distance.size_km) for times in (0.5, 1, 2)]
            labels = [f"under {edge:,g}" for edge in edges] + [f"over {edges[-1]:,g} km"]
            note = "To the nearest 10-km block with a survey."
            colours = dict(zip(labels, DISTANCES, strict=True))
            maps["distance"] = MapImage.classed(
                "Distance to surveys", note, distance, edges, colours
            )
        return maps | self._draw_naive_maps(layout, layout.naive)

    @cached_property
    def planning(self) -> dict[str, MapImage]:
        plan, name = self.data.plan, self.data.species.name
        if plan is None:
            return {}
        priority = self._read(plan.layout.get_ranges(name).survey_priority)
        return {"range": self._draw_range(plan, ""), "priority": _draw_priority(priority)}

    def draw_scenario(self, name: str) -> dict[str, MapImage]:
        species, plan = self.data.species, self.data.plan
        if not species.is_mapped(name):
            return {}
        layout = species.scenarios[name]
        maps, change = self._draw_main_maps(layout), self._read(layout.get_raster("change"))
        maps["change"] = draw_diverging(
            "Change in occupancy", "From the present, by one fit.", change
        )
        if plan and name in plan.get_totals(species.name):
            maps["range"] = self._draw_range(plan, name)
            maps["range_change"] = MapImage.classed(
                "Gain and loss of range",
                "Each cell's most probable outcome.",
                self._read(plan.layout.get_ranges(species.name, name).range_change),
                [0.5, 1.5, 2.5],
                {label: CLASS_COLOURS[label] for label in CHANGE_CLASSES},
            )
        if species.summary.scenarios[name].submodels:
            maps |= self._draw_naive_maps(layout, species.layout.naive.get_scenario(name))
        return maps

    @cached_property
    def _occupancy_max(self) -> float:
        layouts = self.data.species.layout, *self.data.species.scenarios.values()
        files = filter(Path.is_file, (layout.get_raster("occupancy") for layout in layouts))
        return min(round_up(max(self._read(file).largest for file in files)), 1)

    def _read(self, path: Path) -> RasterBand:
        return RasterBand.read(path, like=self.data.occupancy)

    def _draw_occupancy(self, title: str, note: str, path: Path) -> MapImage:
        band = self._read(path)
        if band.largest > self._occupancy_max:
            note += f" Values reach {band.largest:.2g}, above this scale."
        return MapImage.ramp(title, note, band, (0, self._occupancy_max), VIRIDIS)

    def _draw_main_maps(self, layout: ModelLayout) -> dict[str, MapImage]:
        title = "Relative occupancy" if self.data.summary.why_relative else "Occupancy"
        sd = self._read(layout.get_raster("occupancy_sd"))
        return {
            **self._draw_abundance_maps(layout),
            "occupancy": self._draw_occupancy(
                title, "The posterior mean.", layout.get_raster("occupancy")
            ),
            "sd": draw_sequential("Uncertainty", "The posterior SD of occupancy.", sd, MAGMA),
            "extrapolation": MapImage.classed(
                "Extrapolation",
                "Covariates against their surveyed range. Far is over a tenth of that range.",
                self._read(layout.get_raster("extrapolation")),
                [FAR_OUTSIDE, 0],
                EXTRAPOLATION,
            ),
        }

    def _draw_abundance_maps(self, layout: ModelLayout) -> dict[str, MapImage]:
        if not (metadata := self.data.species.fit.metadata).has_abundance:
            return {}
        title = "Relative abundance" if metadata.relative_reason else "Abundance"
        mean, sd = (self._read(layout.get_raster(name)) for name in ("abundance", "abundance_sd"))
        maps = {
            "abundance": draw_sequential(
                title, f"The posterior mean: {metadata.abundance_unit}.", mean, VIRIDIS
            ),
            "abundance_sd": draw_sequential(
                "Uncertainty", "The posterior SD of abundance.", sd, MAGMA
            ),
        }
        if (path := layout.get_raster("abundance_change")).is_file():
            note = "From the present, by one fit."
            maps[path.stem] = draw_diverging("Change in abundance", note, self._read(path))
        return maps

    def _draw_naive_maps(self, layout: ModelLayout, naive: ModelLayout) -> dict[str, MapImage]:
        summary = self.data.summary
        has_no_submodels = layout == self.data.species.layout and not summary.submodels
        if has_no_submodels or not (naive.get_raster("occupancy")).is_file():
            return {}
        note = "From the surveys alone."
        maps = {
            "naive": self._draw_occupancy("Without sub-models", note, naive.get_raster("occupancy"))
        }
        if (path := layout.get_raster("sd_change")).is_file():
            note = "With sub-models, less without. Below zero, they made the map surer."
            maps["sd_change"] = draw_diverging("Change in uncertainty", note, self._read(path))
        for path in sorted(layout.root.glob("disagreement_*.tif")):
            name = path.stem.removeprefix("disagreement_")
            note = "The sub-model's probability, less the occupancy from the surveys alone."
            maps[path.stem] = draw_diverging(f"Disagreement with {name}", note, self._read(path))
        return maps

    def _draw_range(self, plan: StoredPlan, scenario: str) -> MapImage:
        name = self.data.species.name
        return MapImage.classed(
            "Range",
            f"Occupancy is over {plan.get_totals(name)[scenario]['threshold']:g} with a "
            "probability of at least 95% (core), 50% (likely) or 5% (possible).",
            self._read(plan.layout.get_ranges(name, scenario).exceedance),
            list(RANGE_CLASSES.values()),
            {"outside": CLASS_COLOURS["absent"]}
            | {label: CLASS_COLOURS[label] for label in RANGE_CLASSES},
        )


def draw_plan_maps(plan: StoredPlan) -> Mapping[str, MapImage]:
    priority = RasterBand.read(plan.layout.survey_priority)
    if plan.layout.richness.name not in plan.record.files:
        return {"priority": _draw_priority(priority)}
    richness, sd = (
        RasterBand.read(path, like=priority)
        for path in (plan.layout.richness, plan.layout.richness_sd)
    )
    rows = [row for row in plan.record.totals if row.get("included", True)]
    note = "The expected number of species."
    if any(row["occupancy_scale"] == "relative" for row in rows):
        note = "An index, not a number of species, as some occupancy is relative."
    return {
        "richness": draw_sequential("Richness", note, richness, VIRIDIS),
        "sd": draw_sequential("Uncertainty", "The posterior SD of richness.", sd, MAGMA),
        "priority": _draw_priority(priority),
    }


def draw_sequential(title: str, note: str, band: RasterBand, colours: tuple[str, ...]) -> MapImage:
    return MapImage.ramp(title, note, band, (0, round_up(band.largest)), colours)


def draw_diverging(title: str, note: str, band: RasterBand) -> MapImage:
    limit = round_up(band.largest)
    return MapImage.ramp(title, note, band, (-limit, limit), RED_TO_BLUE)


def _draw_priority(band: RasterBand) -> MapImage:
    note = "The percentage of the whole map's variance that one more survey here would remove."
    return draw_sequential("Where to survey next", note, band, MAGMA)
