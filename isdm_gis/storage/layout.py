"""The paths in an output directory. Nothing here reads or writes a file.

An entry read from a class, such as `ModelLayout.fit`, is its path relative to the root.
"""

from dataclasses import dataclass
from pathlib import Path

from isdm_gis.storage.atomic import to_directory_name


@dataclass(frozen=True)
class _Entry:
    relative_path: str

    def __get__(self, layout: _Layout | None, owner: type) -> Path:
        return (layout.root if layout else Path()) / self.relative_path


@dataclass(frozen=True)
class _Layout:
    root: Path

    def get_raster(self, name: str) -> Path:
        return self.root / f"{name}.tif"


class _ResultLayout(_Layout):
    report = _Entry("report.html")
    covariates = _Entry("covariates.tif")
    covariate_style = _Entry("covariates.qml")
    covariate_table = _Entry("covariates.csv")


class ModelLayout(_ResultLayout):
    """The directory of a species, of its naive model, or of a scenario of either."""

    fit = _Entry("fit.nc")
    summary = _Entry("summary.json")
    coefficients = _Entry("coefficients.csv")
    ledger = _Entry("ledger.csv")
    slide = _Entry("maps.png")
    block_summaries = _Entry("block_summaries.tif")
    figures = _Entry("figures")
    compared_coefficients = _Entry("coefficients_compared.csv")
    weights = _Entry("weights.csv")
    range_table = _Entry("range.csv")
    trend_table = _Entry("trend.csv")
    trend = _Entry("trend.tif")
    yearly_occupancy = _Entry("years/occupancy.tif")
    yearly_occupancy_sd = _Entry("years/occupancy_sd.tif")
    held_out_scores = _Entry("held_out.csv")

    @property
    def naive(self) -> ModelLayout:
        return ModelLayout(self.root / "naive")

    def get_scenario(self, name: str | None) -> ModelLayout:
        """The present, whose name is None or "", is the directory itself."""
        return ModelLayout(self.root / "scenarios" / to_directory_name(name)) if name else self

    def get_figure(self, name: str) -> Path:
        return self.figures / f"{name}.png"

    def get_disagreement(self, submodel: str) -> Path:
        return self.get_raster(f"disagreement_{to_directory_name(submodel)}")


class RangeLayout(_Layout):
    """A plan's directory of one species and scenario."""

    exceedance = _Entry("exceedance.tif")
    survey_priority = _Entry("survey_priority.tif")
    range = _Entry("range.gpkg")
    range_change = _Entry("range_change.tif")
    range_change_areas = _Entry("range_change_areas.gpkg")


class PlanLayout(_Layout):
    """A plan. The files inside an export follow the conventions of its program."""

    record = _Entry("plan.json")
    species_table = _Entry("species.csv")
    unit_table = _Entry("units.csv")
    unit_layer = _Entry("units.gpkg")
    richness = _Entry("richness.tif")
    richness_sd = _Entry("richness_sd.tif")
    survey_priority = _Entry("survey_priority.tif")
    marxan = _Entry("marxan")
    prioritizr = _Entry("prioritizr")
    zonation = _Entry("zonation")

    def get_ranges(self, species: str, scenario: str | None = None) -> RangeLayout:
        present = ModelLayout(self.root / "species" / to_directory_name(species))
        return RangeLayout(present.get_scenario(scenario).root)


class OutputLayout(_ResultLayout):
    """The output directory of a project. Only `observations` may hold or reveal records."""

    validation = _Entry("validation.csv")
    calibration = _Entry("calibration.csv")
    comparison = _Entry("comparison.csv")
    comparison_records = _Entry("comparison_records.csv")
    comparison_coefficients = _Entry("comparison_coefficients.csv")
    comparison_conclusions = _Entry("comparison_conclusions.csv")
    comparison_score_figure = _Entry("comparison_scores.png")
    comparison_effect_figure = _Entry("comparison_effects.png")
    planning = _Entry("planning")
    community = _Entry("community")
    community_coefficients = _Entry("community/coefficients.csv")
    manifest = _Entry(".isdm-work/steps.json")
    cache = _Entry(".isdm-work/cache")
    version_1_cache = _Entry(".isdm-work/kept")
    superseded = _Entry(".isdm-work/superseded")
    observations = _Entry("observations")
    record_cache = _Entry("observations/.isdm-work")
    superseded_private = _Entry("observations/.isdm-superseded")

    @property
    def plan(self) -> PlanLayout:
        return PlanLayout(self.planning)

    def get_species(self, name: str) -> ModelLayout:
        return ModelLayout(self.root / to_directory_name(name))

    def get_exact_maps(self, species: str) -> ModelLayout:
        return ModelLayout(self.observations / to_directory_name(species))

    def get_exact_summaries(self, species: str) -> Path:
        return self.observations / f"{to_directory_name(species)}_covariates.tif"

    def get_source_layer(self, source: str) -> Path:
        return self.observations / f"{to_directory_name(source)}.gpkg"

    def get_source_summary(self, source: str) -> Path:
        return self.observations / f"{to_directory_name(source)}_summary.tif"
