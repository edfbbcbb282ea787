"""All that a fit knows besides its draws. It is stored as JSON, and holds no record's place."""

from typing import Any

from pydantic import Field

from isdm_gis.covariates.extract import drop_coordinate_names
from isdm_gis.covariates.recipes import FILE_KEYS, Recipe
from isdm_gis.fit.extrapolation import SurveyExtent
from isdm_gis.inference.diagnostics import Convergence
from isdm_gis.model.formula import YEAR
from isdm_gis.model.joint import ObservationModel
from isdm_gis.model.predictor import LinearPredictor
from isdm_gis.model.settings import ABUNDANCE, list_quantities
from isdm_gis.model.variables import Serializable


class CoordinateColumns(Serializable):
    """Where a source's table keeps coordinates that are not plain longitude and latitude."""

    x: str
    y: str
    crs: str


class SourceMetadata(Serializable):
    role: str
    records: int
    sites: int
    sites_detected: int
    support: float | None = None
    layout: CoordinateColumns | None = None
    observation: ObservationModel
    effort_means: dict[str, float]


class RecordBatch(Serializable):
    """One source's records of one year, as a digest by which a later fit can know them."""

    source: str
    file: str
    year: int | None
    records: int
    digest: str | None


class Membership(Serializable):
    """Fits with one `identifier` were sampled together, and their draws are joint."""

    identifier: str
    species_count: int
    borrowed_share: float


class FitMetadata(Serializable):
    """`projected_crs` is the WKT of the flat CRS for distances and, if `spatial`, for x and y."""

    species: str
    formula: str
    transition_formulas: dict[str, str] = Field(default_factory=dict)  # of a dynamic model
    years: tuple[int, ...] = ()  # of the trend
    site_area_km2: float | None = None  # of an abundance model
    seed: int
    software: dict[str, str]
    predictors: dict[str, LinearPredictor]
    recipes: dict[str, dict[str, Any]]
    stack_checksum: str | None
    covariate_years: tuple[int, ...] = ()  # the axis of its yearly layers
    projected_crs: str | None
    spatial: bool
    surveyed: SurveyExtent
    typical: dict[str, float | str]
    sources: dict[str, SourceMetadata]
    batches: list[RecordBatch]
    submodels: dict[str, dict[str, Any]]
    information_shares: dict[str, float] | None = None
    community: Membership | None = None
    convergence: Convergence
    sampling: dict[str, int]
    relative_reason: str | None

    @property
    def predictor(self) -> LinearPredictor:
        """The first state predictor, which sets the level of the state."""
        return next(iter(self.predictors.values()))

    @property
    def state(self) -> str:
        """The part of `predictor`."""
        return next(iter(self.predictors))

    @property
    def has_abundance(self) -> bool:
        return self.state == ABUNDANCE

    @property
    def quantities(self) -> list[str]:
        return list_quantities(self.state)

    @property
    def scale(self) -> str:
        return "relative" if self.relative_reason else "absolute"

    @property
    def abundance_unit(self) -> str:
        if self.relative_reason:
            return "times that of a site with typical covariates"
        area = f" of {self.site_area_km2:g} km²" if self.site_area_km2 else ""
        return f"individuals per survey site{area}"

    @property
    def sites_per_km2(self) -> float | None:
        """The factor from abundance to density, if abundance is absolute and sites have an area."""
        return 1 / self.site_area_km2 if self.site_area_km2 and not self.relative_reason else None

    @property
    def map_year(self) -> int | None:
        """The last surveyed year. None with neither a trend nor a yearly layer."""
        return max(self.years or self.covariate_years, default=None)

    @property
    def names(self) -> list[str]:
        """The variables that the state's predictors need."""
        return list(dict.fromkeys(n for p in self.predictors.values() for n in p.names))

    @property
    def groups(self) -> list[str]:
        """The variables that group the state's random effects."""
        return list(dict.fromkeys(n for p in self.predictors.values() for n in p.groups))

    @property
    def levels(self) -> dict[str, tuple[str, ...]]:
        """The classes seen in training, by categorical variable of the state."""
        return {n: v for p in self.predictors.values() for n, v in p.levels.items()}

    @property
    def layer_names(self) -> list[str]:
        """Of `names`, those that a stack must hold."""
        names = drop_coordinate_names(self.names, self.spatial)
        return [name for name in names if not (self.years and name == YEAR)]

    @property
    def all_predictors(self) -> dict[str, LinearPredictor]:
        """By part: the state's, and those of the sources that have one."""
        own = {name: source.observation.predictor for name, source in self.sources.items()}
        return self.predictors | {name: predictor for name, predictor in own.items() if predictor}

    @property
    def spatial_resolution(self) -> float | None:
        """The finest of any spatial term, in km."""
        terms = (term for predictor in self.all_predictors.values() for term in predictor.terms)
        return min(filter(None, (term.resolution for term in terms)), default=None)

    @property
    def detection_sources(self) -> list[str]:
        """The surveys that have a detection model."""
        models = {name: source.observation for name, source in self.sources.items()}
        surveys = [name for name, m in models.items() if m.predictor and m.likelihood.has_absences]
        return [name for name in surveys if models[name].likelihood.has_detection_probability]

    @property
    def covariates(self) -> list[str]:
        """The formula's names, other than the place."""
        names = drop_coordinate_names(self.names, self.spatial)
        names = self.layer_names if self.transition_formulas else names
        return [name for name in names if name not in self.summaries]

    @property
    def summaries(self) -> list[str]:
        """The covariates that count other sources' records."""
        return [name for name, recipe in self.recipes.items() if "summary_of" in recipe]


def serialize_recipe(recipe: Recipe) -> dict[str, Any]:
    """A recipe as JSON, with files by name alone: a folder could name a person or a site."""
    stored = recipe.model_dump(mode="json", exclude_none=True)
    for key in stored.keys() & FILE_KEYS:
        stored[key] = [file.name for file in recipe.files]
        if by_year := recipe.files_by_year:
            stored[key] = {str(year): [file.name for file in by_year[year]] for year in by_year}
    return stored
