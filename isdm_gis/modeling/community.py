"""The public Community: species that share their designs and their coefficients' priors.

One Model is built from the records of all species. Each species' Model is that one with its own
outcomes, where a record that it lacks has no trials.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pandas as pd

from isdm_gis.core.errors import InputError, add_error_context
from isdm_gis.core.progress import emit_notice
from isdm_gis.fit.build import Fitted
from isdm_gis.fit.community import make_community_fits
from isdm_gis.fit.fit import Fit
from isdm_gis.geo.points import Points
from isdm_gis.inference.settings import SamplingSettings
from isdm_gis.model.community import build_community
from isdm_gis.model.data import SourceData
from isdm_gis.model.joint import JointModel, sort_records, validate_information
from isdm_gis.modeling.inputs import UNLISTED, Inputs, SourceSubset, check_records
from isdm_gis.modeling.model import Model, count_usage, resolve_seed
from isdm_gis.modeling.source import Source, build_inputs
from isdm_gis.modeling.warnings import emit_warnings
from isdm_gis.submodels.prior_fit import build_record_batches
from isdm_gis.surveys.table import Outcome, SurveyTable

if TYPE_CHECKING:
    import xarray as xr

POOLED, ROW = "the community", "#row"


class CommunityFit(NamedTuple):
    """`members` has each species' model and fit. `coefficients` are those that they share."""

    members: dict[str, tuple[Model, Fitted]]
    coefficients: pd.DataFrame


class Community:
    """Several species fitted together. Each coefficient is normal over the species.

    Parameters
    ----------
    formula, sources, covariates, seed, **keys
        As for `Model`.
    species : sequence of str
        At least two names, which the sources find as ``"{species}"`` or in a `species_column`.

    Attributes
    ----------
    coefficients : pandas.DataFrame or None
        After `fit`, the mean and SD over species of each coefficient.

    Raises
    ------
    InputError
        If an argument or a record is invalid.
    """

    coefficients: pd.DataFrame | None = None

    def __init__(
        self,
        formula: str,
        sources: Mapping[str, Source],
        covariates: xr.Dataset | None = None,
        species: Sequence[str] = (),
        *,
        seed: int = 1,
        **keys: Any,
    ) -> None:
        if isinstance(species, str) or not len(species):
            raise InputError(f"species = {species!r}: a Community takes a list of names.")
        sections = {"model": {"occupancy": formula, **keys, "community": True}, "seed": seed}
        self._build(build_inputs(sections, sources, covariates, species, is_community=True))
        for name in species:
            with add_error_context(name):
                self.get_model(name)
        emit_warnings(self.pooled, expects_map=covariates is not None)

    @classmethod
    def from_inputs(
        cls,
        inputs: Inputs,
        subsets: Sequence[SourceSubset] | None = None,
        held_cells: Callable[[Points], np.ndarray] | None = None,
    ) -> Self:
        """From sources already read, as `Model.from_inputs`."""
        community = cls.__new__(cls)
        community._build(inputs, subsets, held_cells)
        return community

    def fit(self, *, seed: int | None = None, **keys: Any) -> dict[str, Fit]:
        """Sample the joint posterior until every species meets the convergence rule.

        Parameters
        ----------
        seed, **keys
            As for `Model.fit`.

        Returns
        -------
        dict of str to Fit
            By species. Draws with the same index are one joint draw.
        """
        seed = resolve_seed(seed, self.inputs.project.seed)
        members, self.coefficients = self.sample(SamplingSettings.parse(keys), seed)
        return {name: model.complete_fit(fitted) for name, (model, fitted) in members.items()}

    def sample(self, sampling: SamplingSettings, seed: int) -> CommunityFit:
        models = {name: self.get_model(name) for name in self.species}
        trainings = [model.naive for model in models.values()]
        joint = self._build_joint_model([training.model for training in trainings])
        fits, table = make_community_fits(joint, self.pooled.naive, trainings, sampling, seed)
        members = zip(models.values(), fits, strict=True)
        return CommunityFit(dict(zip(models, members, strict=True)), table)

    @cached_property
    def species(self) -> list[str]:
        """Those with a record in the likelihood."""
        return [name for name in self.inputs.project.species if self._select_outcomes(name)]

    def get_model(self, species: str) -> Model:
        """One species' model, for its checks and outputs. It shares every design matrix."""
        if not (outcomes := self._select_outcomes(species)):
            raise InputError(UNLISTED)
        pooled, joint = self.pooled.naive, self.pooled.naive.model
        sources, points, components, ledgers, usage = [], [], [], [], []
        for subset, source, places, component in zip(
            self.subsets, pooled.sources, pooled.site_points, joint.components, strict=True
        ):
            if not (outcome := outcomes.get(subset.name)):
                continue
            records = replace(self.pooled.records[subset.name], outcomes={species: outcome})
            records = records.select_species(species)
            source = self._replace_outcome(source, outcome, records, places)
            likelihood, ordered = joint.observation[subset.name].likelihood, sort_records(source)
            with add_error_context(f"sources.{subset.name}"):
                likelihood.validate_data(ordered)
            sources.append(source)
            points.append(places)
            components.append(replace(component, data=likelihood.build_data(ordered)))
            ledgers.append(records.ledger.to_frame())
            usage.append(count_usage(subset, records.ledger.read, records.detections))
        unlisted = joint.observation.keys() - outcomes.keys()
        own = replace(
            joint,
            observation={n: value for n, value in joint.observation.items() if n not in unlisted},
            parameters={n: value for n, value in joint.parameters.items() if n not in unlisted},
            components=tuple(components),
        )
        batches = build_record_batches(self.inputs.surveys, species)
        model = copy(self.pooled)
        model.naive = model.training = replace(
            pooled, species=species, sources=sources, site_points=points, model=own, batches=batches
        )
        model.ledger, model.usage = pd.concat(ledgers, ignore_index=True), pd.DataFrame(usage)
        return model

    def _build(
        self,
        inputs: Inputs,
        subsets: Sequence[SourceSubset] | None = None,
        held_cells: Callable[[Points], np.ndarray] | None = None,
    ) -> None:
        subsets = inputs.subsets if subsets is None else subsets
        self.inputs, self.subsets = inputs, [s for s in subsets if s.survey.species]
        check_records(sum(len(s.survey) * len(s.survey.species) for s in self.subsets))
        pooled = [replace(subset, survey=_pool_species(subset.survey)) for subset in self.subsets]
        self.pooled = Model.from_inputs(POOLED, inputs, pooled, held_cells)
        if not any(s.detections.any() for s in self.pooled.naive.sources if not s.presence_only):
            validate_information(self.pooled.naive.sources, inputs.project.model.state)
        if len(self.species) < len(inputs.project.species):
            emit_notice(f"The community has {len(self.species)} species with records.")

    def _select_outcomes(self, species: str) -> dict[str, Outcome]:
        """By source that lists the species, its outcomes at the pooled model's records."""
        outcomes = {
            subset.name: outcome[self.pooled.records[subset.name].covariates[ROW].to_numpy()]
            for subset in self.subsets
            if (outcome := subset.survey.outcomes.get(species))
        }
        return {name: outcome for name, outcome in outcomes.items() if outcome.usable.any()}

    def _replace_outcome(
        self, source: SourceData, outcome: Outcome, records: SurveyTable, places: Points | None
    ) -> SourceData:
        if source.presence_only:
            grid = self.pooled.rasters.grid
            assert grid is not None
            assert places is not None
            assert records.points is not None
            counts = np.bincount(grid.find_cells(records.points), minlength=grid.mask.size)
            return replace(source, detections=counts[grid.find_cells(places)])
        usable = outcome.usable
        return replace(
            source,
            detections=np.where(usable, outcome.detections, 0).astype(np.int64),
            trials=np.where(usable, outcome.trials, 0).astype(np.int64),
            counts=None if outcome.counts is None else np.where(usable, outcome.counts, 0),
        )

    def _build_joint_model(self, members: Sequence[JointModel]) -> JointModel:
        """A source that does not list a species has a weight of 0 for it."""
        pooled, data = self.pooled.naive, []
        by_member = [{part.name: part.data for part in model.components} for model in members]
        for component in pooled.model.components:
            sites = component.data.sites
            unlisted = component.data._replace(sites=sites | {"weight": 0 * sites["weight"]})
            data.append([own.get(component.name, unlisted) for own in by_member])
        return build_community(pooled.model, data, pooled.options)


def build_model(species: str, inputs: Inputs) -> Model:
    """One species' model, alone or in its community."""
    if inputs.project.model.community:
        return Community.from_inputs(inputs).get_model(species)
    return Model.from_inputs(species, inputs)


def _pool_species(survey: SurveyTable) -> SurveyTable:
    """With the most detections and trials of any species, and each record's index as `ROW`."""
    detections, trials = np.zeros((2, len(survey)), np.int64)
    for outcome in survey.outcomes.values():
        usable = outcome.usable
        np.maximum(detections, outcome.detections, out=detections, where=usable)
        np.maximum(trials, outcome.trials, out=trials, where=usable)
    covariates = survey.covariates.assign(**{ROW: np.arange(len(survey))})
    return replace(survey, outcomes={POOLED: Outcome(detections, trials)}, covariates=covariates)
