"""From one species' prepared records to a Fit."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd
from pyproj import CRS

from isdm_gis import __version__
from isdm_gis.covariates.extract import CovariateExtractor, drop_coordinate_names
from isdm_gis.covariates.recipes import COORDINATES
from isdm_gis.covariates.years import get_stack_years, list_yearly_layers
from isdm_gis.fit.abundance import find_relative_abundance_reason
from isdm_gis.fit.extrapolation import SurveyExtent
from isdm_gis.fit.fit import Fit
from isdm_gis.fit.metadata import (
    CoordinateColumns,
    FitMetadata,
    Membership,
    RecordBatch,
    SourceMetadata,
)
from isdm_gis.fit.netcdf import Draws, FitData, StoredLevels
from isdm_gis.fit.stacks import stack_checksum
from isdm_gis.geo.points import Points
from isdm_gis.inference.sampler import Posterior, sample
from isdm_gis.inference.settings import SamplingSettings
from isdm_gis.model.data import SourceData
from isdm_gis.model.formula import YEAR
from isdm_gis.model.joint import (
    JointModel,
    concatenate_scaling_rows,
    concatenate_state_rows,
    fit_state_predictors,
    validate_information,
)
from isdm_gis.model.likelihoods.constraints import Imputations
from isdm_gis.model.likelihoods.functions import sigmoid
from isdm_gis.model.parameters import qualify
from isdm_gis.model.prediction import Levels, PredictorDraws
from isdm_gis.model.predictor import LinearPredictor
from isdm_gis.model.settings import ABUNDANCE, OCCUPANCY, ModelSettings
from isdm_gis.model.state import StateDraws
from isdm_gis.model.terms.base import IndexedTerm, TermOptions
from isdm_gis.model.terms.linear import Effort
from isdm_gis.model.variables import compute_typical_values
from isdm_gis.storage.cache import get_or_compute

PROBE_COUNT = 200
SATURATED_LOGIT = 8.0
MIN_MONITORED_RANGE = 1e-4
LOCATION_METRES = 10.0


@dataclass(frozen=True)
class Training:
    """What a fit is made from. `recipes` are as a fit stores them."""

    species: str
    settings: ModelSettings
    options: TermOptions
    sources: Sequence[SourceData]
    site_points: Sequence[Points | None]  # by source
    model: JointModel
    extractor: CovariateExtractor
    mappable: bool
    projected_crs: CRS | None
    layouts: Mapping[str, CoordinateColumns]
    recipes: dict[str, dict[str, Any]]
    batches: list[RecordBatch]
    years: tuple[int, ...] = ()  # of the trend
    submodels: dict[str, dict[str, Any]] = field(default_factory=dict)
    imputations: Sequence[Imputations] = ()
    prior_fit: Fit | None = None

    @cached_property
    def visited(self) -> pd.DataFrame:
        """The covariates of all sources' sites."""
        return pd.concat([source.visited for source in self.sources], ignore_index=True)

    @cached_property
    def site_kilometres(self) -> list[np.ndarray]:
        """By source, its sites' coordinates in `projected_crs`, or NaN."""
        return [
            points.to_metres(self.projected_crs) / 1000
            if points and self.projected_crs
            else np.full((len(source.sites), 2), np.nan)
            for source, points in zip(self.sources, self.site_points, strict=True)
        ]

    @property
    def inherits_level(self) -> bool:
        return bool(self.prior_fit and not self.prior_fit.metadata.relative_reason)

    @property
    def unidentified_level_reason(self) -> str | None:
        """Why no sampling could set the level of occupancy, if none could."""
        pairs = list(zip(self.model.observation.values(), self.sources, strict=True))
        # A source with its own offset says nothing of the level at one site.
        if self.inherits_level or any(
            model.likelihood.separates_detection(source) and not model.has_offset
            for model, source in pairs
        ):
            return None
        scale = " at the scale of one site" * any(model.has_offset for model, _ in pairs)
        return f"no source{scale} has repeat visits, trials or perfect detection"


@dataclass(frozen=True)
class Fitted:
    """A fit, with what it was made from and all of its model's draws by name, as (draw, size)."""

    fit: Fit
    training: Training
    draws: Mapping[str, np.ndarray]


def fit_predictors(
    settings: ModelSettings, sources: Sequence[SourceData], options: TermOptions
) -> dict[str, LinearPredictor]:
    """The state's predictors. Species that were surveyed together share them through the cache."""
    if not settings.community:
        validate_information(sources, settings.state)
    key = (
        settings,
        options,
        [hash_table(concatenate_scaling_rows(sources, part)) for part in settings.formulas],
    )
    return get_or_compute("design", key, partial(fit_state_predictors, settings, sources, options))


def make_fit(training: Training, sampling: SamplingSettings, seed: int) -> Fitted:
    model, rng = training.model, np.random.default_rng(seed)
    probes = choose_probes(training, rng)
    unobserved = [rng.choice(each.matrix, PROBE_COUNT // 4) for each in training.imputations]
    arguments = sampling, seed, training.imputations
    posterior = get_or_compute(
        "draws",
        (model, hash_table(probes), training.years, arguments),
        partial(
            sample,
            model,
            partial(compute_monitored, model, training.years, probes, unobserved),
            *arguments,
        ),
    )
    return build_fit(training, posterior, seed)


def build_fit(
    training: Training, posterior: Posterior, seed: int, community: Membership | None = None
) -> Fitted:
    model, stack = training.model, training.extractor.stack
    draws, names, sites = _pool_chains(posterior.draws), model.state_names, training.visited
    classes = {name for predictor in model.predictors.values() for name in predictor.levels}
    is_spatial = bool(training.extractor.projected_crs and {*COORDINATES} & {*names})
    covariates = drop_coordinate_names(names, is_spatial)
    kilometres = [
        values[source.is_visited]
        for source, values in zip(training.sources, training.site_kilometres, strict=True)
    ]
    continuous = [name for name in covariates if name not in classes]
    surveyed = SurveyExtent.from_sites(sites, continuous, np.vstack(kilometres))
    prior = training.prior_fit.metadata if training.prior_fit else None
    is_yearly = bool(list_yearly_layers(stack, training.recipes))
    typical = compute_typical_values(sites[names], classes)
    if training.years and YEAR in typical:  # so that response curves agree with the map
        typical[YEAR] = (str if YEAR in classes else float)(training.years[-1])
    metadata = FitMetadata(
        species=training.species,
        formula=training.settings.state_formula,
        site_area_km2=training.settings.site_area,
        transition_formulas={p: getattr(training.settings, p) for p in [*model.predictors][1:]},
        years=training.years,
        seed=seed,
        software={"isdm-gis": __version__} | {name: version(name) for name in ("numpyro", "jax")},
        predictors=dict(model.predictors),
        recipes=training.recipes,
        stack_checksum=None if stack is None else stack_checksum(stack, training.recipes),
        covariate_years=tuple(get_stack_years(stack).tolist()) if is_yearly else (),
        projected_crs=training.projected_crs.to_wkt() if training.projected_crs else None,
        spatial=is_spatial,
        surveyed=surveyed.joined(prior.surveyed) if prior else surveyed,
        sources={source.name: _describe_source(source, training) for source in training.sources},
        typical=typical,
        batches=training.batches + (prior.batches if prior else []),
        submodels=training.submodels,
        community=community,
        convergence=posterior.convergence,
        sampling=asdict(posterior.statistics)
        | {"retunes": posterior.retunes, "imputations": posterior.imputations},
        relative_reason=_find_relative_reason(training, draws),
    )
    stored, random_effects = [], dict[tuple[str, str], Levels]()
    for part, term, levels, counts in _iterate_levels(training, draws):
        stored.append(
            StoredLevels.from_levels(part, term.label, levels, counts, term.min_locations)
        )
        random_effects |= {(part, term.label): levels} if term.is_integrated else {}
    data = FitData(_group_draws(model, posterior), tuple(stored), posterior.is_divergent)
    unmapped_sites = None
    if training.years and not training.mappable:
        unmapped_sites = sites.drop(columns=YEAR)
    fit = Fit(metadata, data, unshared_levels=random_effects, unmapped_sites=unmapped_sites)
    return Fitted(fit, training, draws)


def hash_table(table: pd.DataFrame) -> tuple[str, np.ndarray]:
    rows = pd.util.hash_pandas_object(table.assign(_=0), index=False)
    return str(dict(table.dtypes)), rows.to_numpy()


def _pool_chains(draws: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {
        name: values.reshape(values.shape[0] * values.shape[1], *values.shape[3:])
        for name, values in draws.items()
    }


def choose_probes(training: Training, rng: np.random.Generator) -> pd.DataFrame:
    """Seeded rows at which ψ must converge: half of them cells of the map."""
    predictor, extractor, tables = training.model.predictor, training.extractor, []
    if training.mappable:
        names, year = training.model.state_names, max(training.years, default=None)
        cells = extractor.find_complete_cells(names, year)
        cells = rng.choice(cells, min(PROBE_COUNT // 2, len(cells)), replace=False)
        table = extractor.extract_at_cells(names, cells, year).assign(
            **{YEAR: year} if year else {}
        )
        tables.append(table[np.isfinite(predictor.build_matrix(table)).all(axis=1)])
    count = min(PROBE_COUNT - sum(map(len, tables)), len(training.visited))
    tables.append(training.visited.iloc[rng.choice(len(training.visited), count, replace=False)])
    return pd.concat(tables, ignore_index=True)


def compute_monitored(
    model: JointModel,
    years: Sequence[int],
    probes: pd.DataFrame,
    unobserved: Sequence[np.ndarray],
    chains: Mapping[str, np.ndarray],
) -> Iterator[np.ndarray]:
    """ψ at the probes, its yearly means, the reported coefficients, and every hyperparameter."""
    draws, shape = _pool_chains(chains), next(iter(chains.values())).shape[:2]
    parts = {
        part: PredictorDraws.from_draws(part, predictor, model.parameters[part], draws)
        for part, predictor in model.predictors.items()
    }
    state = parts[model.state]
    logits = [state.predict(probes).compute_mean(), *(m @ state.coefficients for m in unobserved)]
    logit = np.vstack(logits)
    logit = logit[logit.any(axis=1)]
    # Where ψ rounds to 0 or 1 it would seem never to move. Its logit has the same ranks.
    is_saturated = np.abs(logit).mean(axis=1, keepdims=True) > SATURATED_LOGIT
    names = [name for name, parameter in model.named_parameters.items() if parameter.is_reported]
    columns = [draws[name] for name in (*names, *model.named_hyperparameters)]
    occupancy = np.where(is_saturated, logit, sigmoid(logit)).T
    if years:
        columns += _monitor_years(StateDraws(parts, years), probes)
    yield np.column_stack([occupancy, *columns]).astype(np.float32).reshape(*shape, -1)


def _monitor_years(state: StateDraws, probes: pd.DataFrame) -> list[np.ndarray]:
    """Each year's mean ψ or λ over the probes, its change and, if dynamic, the last year's ψ."""
    steps = state.iterate_years(lambda year: probes.assign(**{YEAR: year}), integrate=False)
    means = []
    for step in steps:
        occupancy = step[OCCUPANCY]
        means.append(np.nanmean(step.get(ABUNDANCE, occupancy), axis=0))
    rows = [*means, means[-1] - means[0], *(occupancy if state.is_dynamic else ())]
    return [row for row in rows if np.ptp(row) > MIN_MONITORED_RANGE]


def _describe_source(source: SourceData, training: Training) -> SourceMetadata:
    observation = training.model.observation[source.name]
    terms = observation.predictor.terms if observation.predictor else ()
    return SourceMetadata(
        role="presence-only" if source.presence_only else source.settings.role,
        records=source.record_count,
        sites=len(source.drop_padding().sites),
        sites_detected=source.detected_site_count,
        support=source.settings.support,
        layout=training.layouts.get(source.name),
        observation=observation,
        effort_means=next((term.means for term in terms if isinstance(term, Effort)), {}),
    )


def _find_relative_reason(training: Training, draws: Mapping[str, np.ndarray]) -> str | None:
    """Why the data do not set the level of occupancy, if they do not."""
    if training.inherits_level or training.unidentified_level_reason:
        return training.unidentified_level_reason
    model, column_count = training.model, training.model.predictor.column_count
    if model.state == ABUNDANCE:
        return find_relative_abundance_reason(model, draws)
    pairs = zip(model.sources, training.sources, strict=True)
    designs = [part.designs[OCCUPANCY] for part, source in pairs if not source.presence_only]
    site_count = sum(len(design.row) for design in designs)
    sums = (np.bincount(d.row, None, len(d.matrix)).astype(np.float32) @ d.matrix for d in designs)
    mean_row = np.sum([row[:column_count] for row in sums], axis=0) / site_count
    level = np.hstack([draws[name] for name in model.coefficient_names]) @ mean_row
    if names := designs[0].indexed_names:
        weights = np.sum([d.sparse.sum(axis=0) for d in designs if d.sparse is not None], axis=0)
        level += np.hstack([draws[name] for name in names]) @ weights / site_count
    reported = list(model.predictor.reported_columns)
    prior_sd = training.settings.prior_sd * np.linalg.norm(mean_row[reported])
    if (sd := np.std(level)) > prior_sd / 2:
        return f"the mean logit of occupancy has an SD of {sd:.2f}, over half its prior's"
    return None


def _group_draws(model: JointModel, posterior: Posterior) -> dict[str, Draws]:
    """By variable of fit.nc: each part's dense coefficients, and its hyperparameters."""
    variables = {part: part for part in model.predictors}
    variables |= {name: f"source_{number}" for number, name in enumerate(model.observation, 1)}
    draws = {}
    for part, variable in variables.items():
        if dense := [p for p in model.parameters[part] if p.keys is None]:
            values = [posterior.draws[qualify(part, p.name)][:, :, 0] for p in dense]
            labels = tuple(label for parameter in dense for label in parameter.labels)
            draws[variable] = Draws(part, labels, np.concatenate(values, axis=-1, dtype=float))
    for part, variable in variables.items():
        if names := tuple(h.name for p in model.parameters[part] for h in p.hyperparameters):
            stacked = np.stack([posterior.draws[qualify(part, name)] for name in names], axis=-1)
            variable = "smoothing" if part == OCCUPANCY else f"{variable}_smoothing"
            draws[variable] = Draws(part, names, stacked)
    return draws


def _iterate_levels(
    training: Training, draws: Mapping[str, np.ndarray]
) -> Iterator[tuple[str, IndexedTerm, Levels, np.ndarray]]:
    """Each indexed term with its draws, and the number of locations that inform each level."""
    model, sources = training.model, training.sources
    parameters, predictors = model.named_parameters, model.all_predictors
    if not any(predictor.indexed_terms for predictor in predictors.values()):
        return
    keys = (np.vstack(training.site_kilometres) * 1000 / LOCATION_METRES).round() @ [1, 1j]
    location = np.unique(keys, return_inverse=True, equal_nan=False)[1]
    by_source = np.split(location, np.cumsum([len(source.sites) for source in sources])[:-1])
    rows = {s.name: (s.visits, own[s.site]) for s, own in zip(sources, by_source, strict=True)}
    for part, predictor in predictors.items():
        table, location_of_row = rows.get(part) or (concatenate_state_rows(sources, part), location)
        for term in predictor.indexed_terms:
            name = qualify(part, term.label)
            level_keys = np.asarray(parameters[name].keys)
            index = np.searchsorted(level_keys, term.locate_levels(table).keys)
            pairs = pd.unique((index * len(location) + location_of_row[:, None]).ravel())
            counts = np.bincount(pairs // len(location), minlength=len(level_keys))
            if training.prior_fit and part not in rows:  # it has shared those levels already
                is_shared = np.isin(
                    level_keys, training.prior_fit.get_draws().levels[term.label][0]
                )
                counts += is_shared * term.min_locations
            yield part, term, Levels(level_keys, draws[name].T), counts
