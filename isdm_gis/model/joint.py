"""The one model: named parameters, and a list of weighted likelihoods about a latent state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd

from isdm_gis.core.errors import InputError, add_error_context
from isdm_gis.core.progress import emit_notice
from isdm_gis.model.abundance import DISPERSION_PARAMETER
from isdm_gis.model.data import Observations, SourceData
from isdm_gis.model.design import Design
from isdm_gis.model.likelihoods.base import AnyLikelihood, Factor, Likelihood, select_likelihood
from isdm_gis.model.parameters import Array, Hyperparameter, Parameter, qualify
from isdm_gis.model.predictor import LinearPredictor
from isdm_gis.model.settings import ABUNDANCE, NEGATIVE_BINOMIAL, OCCUPANCY, ModelSettings
from isdm_gis.model.terms.base import TermOptions
from isdm_gis.model.variables import Serializable

DETECTION = "detection"


def get_offset_name(state: str) -> str:
    return f"{state} offset"


@dataclass(frozen=True, eq=False)
class Component:
    """One source or sub-model: a likelihood, its data, and the designs of its inputs.

    `shared` has, by input, the names of the scalar parameters that all sources read.
    """

    name: str
    likelihood: Factor
    data: Observations
    designs: Mapping[str, Design]
    shared: Mapping[str, str] = field(default_factory=dict)

    @property
    def scalars(self) -> dict[str, str]:
        """By input, the model's name of each scalar parameter that the likelihood reads."""
        own = {p.name: qualify(self.name, p.name) for p in self.likelihood.get_parameters()}
        return {**own, **self.shared}

    def compute_inputs(self, values: Mapping[str, Array]) -> dict[str, Array]:
        """What the likelihood reads, from parameters by name with any leading axes."""
        inputs = {name: design.multiply(values) for name, design in self.designs.items()}
        return inputs | {name: values[parameter] for name, parameter in self.scalars.items()}

    def take(
        self, sites: np.ndarray, records: np.ndarray | None = None, site: np.ndarray | None = None
    ) -> Self:
        """Of some sites, by default with all their records."""
        if records is None:
            records, site = self.data.find_records(sites)
        designs = {n: d.take(records if d.by_record else sites) for n, d in self.designs.items()}
        return replace(self, data=self.data.take(sites, records, site), designs=designs)

    def split_sites(self, max_records: int) -> list[np.ndarray]:
        """Runs of consecutive sites with about `max_records` records each."""
        block = self.likelihood.block_size
        starts = np.unique(self.data.record_site[::max_records] // block * block)
        return np.split(np.arange(self.data.site_count), starts[1:])


class ObservationModel(Serializable):
    """A source's likelihood, and its detection or bias predictor if it has one."""

    likelihood: AnyLikelihood
    predictor: LinearPredictor | None = None
    has_offset: bool = False  # in logit ψ or log λ, as its sites are larger than other sources'


@dataclass(frozen=True, eq=False)
class JointModel:
    """`parameters` are by part: a state predictor's name, or a source's.

    `components` has the sources, in the order of `observation`, and then the sub-models.
    """

    predictors: Mapping[str, LinearPredictor]
    observation: Mapping[str, ObservationModel]
    parameters: Mapping[str, Sequence[Parameter]]
    components: tuple[Component, ...] = field(repr=False)
    species_count: int = 1

    @classmethod
    def build(
        cls,
        settings: ModelSettings,
        sources: Sequence[SourceData],
        options: TermOptions,
        predictors: Mapping[str, LinearPredictor],
        extra_keys: Mapping[str, np.ndarray] | None = None,
    ) -> Self:
        """`extra_keys` are levels of indexed terms to sample although no record takes them."""
        edges = np.cumsum([0, *(len(source.sites) for source in sources)])
        parameters, state_designs = {}, {}
        for part, predictor in predictors.items():
            sites = concatenate_state_rows(sources, part)
            keys = predictor.collect_keys(sites)
            for label in keys.keys() & (extra_keys or {}).keys():
                keys[label] = np.union1d(keys[label], (extra_keys or {})[label])
            parameters[part] = _get_parameters(predictor, keys, options)
            state_designs[part] = predictor.build_design(part, sites, keys)
        shared = {}
        if settings.abundance_distribution == NEGATIVE_BINOMIAL:
            parameters[ABUNDANCE].append(DISPERSION_PARAMETER)
            shared[DISPERSION_PARAMETER.name] = qualify(ABUNDANCE, DISPERSION_PARAMETER.name)
        supports = [s.settings.support or 0 for s in sources if not s.presence_only]
        if finest := min(supports, default=0):
            emit_notice(
                f"Every source has a support, so {settings.state} refers to {finest:g}-m squares."
            )

        observation, components, offset = {}, [], get_offset_name(settings.state)
        has_offsets = {s.name: (s.settings.support or 0) > finest for s in sources}
        likelihoods = _select_likelihoods(settings, sources, has_offsets)
        for source, start, stop in zip(sources, edges, edges[1:], strict=False):
            name, source = source.name, sort_records(source)
            designs = {p: _slice_design(d, start, stop, name) for p, d in state_designs.items()}
            likelihood, has_offset = likelihoods[name], has_offsets[name]
            with add_error_context(f"sources.{name}"):
                likelihood.validate_data(source)
                own = likelihood.fit_predictor(source.drop_padding(), options)
            parameters[name] = [Parameter(offset, [offset], sd=options.prior_sd)] * has_offset
            if has_offset:
                level = next(iter(designs))
                designs[level] = _append_ones(designs[level], qualify(name, offset))
            if own:
                keys = own.collect_keys(source.visits)
                parameters[name] += _get_parameters(own, keys, options)
                design = own.build_design(name, source.visits, keys)
                designs[DETECTION] = replace(design, by_record=True)
            parameters[name] += likelihood.get_parameters()
            observation[name] = ObservationModel(
                likelihood=likelihood, predictor=own, has_offset=has_offset
            )
            data = likelihood.build_data(source)
            components.append(Component(name, likelihood, data, designs, shared))
        return cls(predictors, observation, parameters, tuple(components))

    @property
    def predictor(self) -> LinearPredictor:
        """The first state predictor, which sets the level of the state."""
        return next(iter(self.predictors.values()))

    @property
    def state(self) -> str:
        """The part of `predictor`."""
        return next(iter(self.predictors))

    @property
    def state_names(self) -> list[str]:
        """The variables that the state's predictors need."""
        return list(dict.fromkeys(n for p in self.predictors.values() for n in p.names))

    @property
    def all_predictors(self) -> dict[str, LinearPredictor]:
        """By part: the state's, and those of the sources that have one."""
        own = {name: m.predictor for name, m in self.observation.items() if m.predictor}
        return {**self.predictors, **own}

    @property
    def sources(self) -> tuple[Component, ...]:
        return self.components[: len(self.observation)]

    @property
    def named_parameters(self) -> dict[str, Parameter]:
        return {qualify(part, p.name): p for part, ps in self.parameters.items() for p in ps}

    @property
    def named_hyperparameters(self) -> dict[str, Hyperparameter]:
        return {
            qualify(part, hyperparameter.name): hyperparameter
            for part, parameters in self.parameters.items()
            for parameter in parameters
            for hyperparameter in (*parameter.hyperparameters, *parameter.means, *parameter.sds)
        }

    @property
    def coefficient_names(self) -> tuple[str, ...]:
        """The parameters that the columns of the first state predictor's matrix multiply."""
        return tuple(qualify(self.state, p.name) for p in self.predictor.get_dense_parameters())

    def add_factor(
        self,
        name: str,
        factor: Factor,
        matrix: np.ndarray,
        data: Observations,
        parameter_names: tuple[str, ...] = (),
    ) -> Self:
        """With a factor about `matrix` times some parameters, by default `coefficient_names`."""
        design = Design.from_matrix(parameter_names or self.coefficient_names, matrix)
        designs = {self.state: design}
        return replace(
            self,
            parameters={**self.parameters, name: factor.get_parameters()},
            components=(*self.components, Component(name, factor, data, designs)),
        )


def sort_records(source: SourceData) -> SourceData:
    """With its records in the order of their sites, as a likelihood takes them."""
    if (np.diff(source.site) >= 0).all():
        return source
    return source.take_records(np.argsort(source.site, kind="stable"))


def concatenate_state_rows(sources: Sequence[SourceData], part: str) -> pd.DataFrame:
    """The covariates that the state's `part` reads, with one row a site of each source."""
    tables = [
        s.sites.iloc[s.find_state_rows(part)] if s.year_count > 1 else s.sites for s in sources
    ]
    return pd.concat(tables, ignore_index=True)


def concatenate_scaling_rows(sources: Sequence[SourceData], part: str) -> pd.DataFrame:
    """The visited sites or, in a dynamic model, each location in each year that `part` reads."""
    tables = [
        s.sites.iloc[np.unique(s.find_state_rows(part))] if s.year_count > 1 else s.visited
        for s in sources
    ]
    return pd.concat(tables, ignore_index=True)


def fit_state_predictors(
    settings: ModelSettings, sources: Sequence[SourceData], options: TermOptions
) -> dict[str, LinearPredictor]:
    """Scale over the sources' sites."""
    predictors = {}
    for part, formula in settings.formulas.items():
        sites = concatenate_scaling_rows(sources, part)
        with add_error_context(f"model.{part}"):
            predictors[part] = LinearPredictor.fit(formula, sites, options)
            if not predictors[part].column_count:
                raise InputError("the formula has only indexed terms. Remove its - 1.")
    return predictors


def validate_information(sources: Sequence[SourceData], state: str = OCCUPANCY) -> None:
    """Refuse records that cannot show where the species is and is not."""
    surveys = [source for source in sources if not source.presence_only]
    if not surveys:
        raise InputError(
            f"no source in the likelihood has absences, so nothing sets the level of {state}. "
            "Add surveys that record zeros."
        )
    if not any(source.detections.any() for source in surveys):
        raise InputError(
            f"there are no detections in the {sum(s.record_count for s in surveys):,} survey "
            "records used, so there is nothing to map. Check the species' name, the detections "
            "column and the filters."
        )
    if state == ABUNDANCE and any(source.has_counts for source in surveys):
        return
    if all(source.detected_site_count == len(source.visited) for source in surveys) and not any(
        source.settings.perfect and (source.detections < source.trials).any() for source in surveys
    ):
        raise InputError(
            "the species was detected at every site, so nothing shows where it is absent. "
            "Add the surveys that did not find it, as zeros."
        )


def _select_likelihoods(
    settings: ModelSettings, sources: Sequence[SourceData], has_offsets: Mapping[str, bool]
) -> dict[str, Likelihood]:
    """By source. One whose detection neither it nor another source identifies is relative."""
    likelihoods, single_visits = {}, []
    for source in sources:
        with add_error_context(f"sources.{source.name}"):
            likelihoods[source.name] = likelihood = select_likelihood(source, settings)
        if likelihood.has_absences and not likelihood.separates_detection(source):
            single_visits.append(source.name)
    at_site_scale = [
        n for n, each in likelihoods.items() if each.has_absences and not has_offsets[n]
    ]
    has_level = not {*at_site_scale} <= {*single_visits}
    for name in single_visits:
        if has_offsets[name] or not has_level:
            likelihoods[name] = likelihoods[name].to_relative(
                is_reference=[name] == at_site_scale[:1]
            )
    return likelihoods


def _get_parameters(
    predictor: LinearPredictor, keys: Mapping[str, np.ndarray], options: TermOptions
) -> list[Parameter]:
    indexed = [term.get_parameter(keys[term.label], options) for term in predictor.indexed_terms]
    return predictor.get_dense_parameters(options) + indexed


def _slice_design(design: Design, start: int, stop: int, source: str) -> Design:
    """One source's rows. All sources share the matrix."""
    row = design.row[start:stop]
    rows, counts = np.unique(row, return_counts=True)
    is_undefined = np.isnan(design.matrix[rows[0] : rows[-1] + 1].sum(axis=1))[rows - rows[0]]
    if undefined_count := counts[is_undefined].sum():
        raise InputError(
            f"the formula has no value at {undefined_count:,} sites of '{source}': they hold "
            "a class that the other sites lack, or a term is undefined there."
        )
    return replace(
        design,
        matrix=design.matrix[rows[0] : rows[-1] + 1],
        row=row - rows[0],
        sparse=None if design.sparse is None else design.sparse[start:stop],
    )


def _append_ones(design: Design, name: str) -> Design:
    design = design.take(np.arange(len(design.row)))
    matrix = np.pad(design.matrix, [(0, 0), (0, 1)], constant_values=1)
    return replace(design, dense_names=(*design.dense_names, name), matrix=matrix)
