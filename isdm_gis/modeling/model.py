"""The public Model, which is also the builder behind project files, validation and comparison."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from pyproj import CRS

from isdm_gis.core.errors import InputError, add_error_context
from isdm_gis.core.progress import emit_notice
from isdm_gis.covariates.extract import CovariateExtractor, drop_coordinate_names
from isdm_gis.covariates.recipes import sort_by_dependency
from isdm_gis.fit.build import Fitted, Training, fit_predictors
from isdm_gis.fit.fit import Fit
from isdm_gis.fit.metadata import CoordinateColumns, serialize_recipe
from isdm_gis.geo.geodesy import compute_cell_areas
from isdm_gis.geo.points import LONGITUDE_LATITUDE, Points
from isdm_gis.inference.settings import SamplingSettings
from isdm_gis.model.formula import YEAR
from isdm_gis.model.joint import JointModel
from isdm_gis.model.settings import OCCUPANCY
from isdm_gis.model.terms.base import TermOptions
from isdm_gis.model.variables import compute_typical_values
from isdm_gis.modeling.dynamics import expand_years, validate_resurveys
from isdm_gis.modeling.fits import fit_metamodel
from isdm_gis.modeling.inputs import UNLISTED, Inputs, SourceSubset, check_records
from isdm_gis.modeling.metamodel import Metamodel
from isdm_gis.modeling.pointwise import compute_log_likelihood
from isdm_gis.modeling.settings import Specification
from isdm_gis.modeling.sites import count_in_cells, gather_sites
from isdm_gis.modeling.source import Source, build_inputs
from isdm_gis.modeling.survey_covariates import SurveyCovariates
from isdm_gis.modeling.warnings import emit_warnings
from isdm_gis.modeling.yearly import select_surveyed_years
from isdm_gis.modeling.years import find_state_years, validate_source_overlap
from isdm_gis.submodels.base import Submodel, SubmodelContext
from isdm_gis.submodels.prior_fit import build_record_batches
from isdm_gis.submodels.read import read_prior_fit, read_submodels
from isdm_gis.surveys.io.coordinates import find_coordinate_columns
from isdm_gis.surveys.settings import SurveySettings, TableSettings
from isdm_gis.surveys.table import SurveyTable

if TYPE_CHECKING:
    import xarray as xr


class Model:
    """One species' integrated model, built in memory.

    Parameters
    ----------
    formula : str, optional
        The occupancy formula, such as ``"s(elevation) + forest + s(x, y)"``. An abundance model
        has the keyword ``abundance`` instead.
    sources : mapping of str to Source
        The data sets, by name.
    covariates : xarray.Dataset, optional
        Layers with dimensions (y, x) and a CRS. Records take the value of their cell, unless every
        survey has a column of the layer's name. A name with no layer is a column of the sources.
        A (year, y, x) layer is matched to each record's year.
    species : str, optional
        Required if a source finds its records by species name.
    submodels : mapping of str to mapping, optional
        The keys of a project's ``[submodels.NAME]`` sections.
    seed : int
        Of thinning and imputation, and by default of sampling.
    **keys
        The other keys of a project's ``[model]``, such as ``prior_sd``, or ``colonization`` and
        ``extinction`` for a dynamic model.

    Attributes
    ----------
    ledger : pandas.DataFrame
        The records that each step removed from each source.
    usage : pandas.DataFrame
        By source: its role, and its records read, used and with a detection.

    Raises
    ------
    InputError
        If an argument or a record is invalid.
    """

    def __init__(
        self,
        formula: str | None = None,
        sources: Mapping[str, Source] | None = None,
        covariates: xr.Dataset | None = None,
        species: str | None = None,
        *,
        submodels: Mapping[str, Mapping[str, Any]] | None = None,
        seed: int = 1,
        **keys: Any,
    ) -> None:
        if OCCUPANCY in keys:
            raise InputError("the occupancy formula is the first argument. Remove 'occupancy'.")
        if keys.get("community"):
            raise InputError("a Model is of one species. For several, use isdm_gis.Community.")
        sections = {"model": {OCCUPANCY: formula, **keys}, "seed": seed}
        sections |= {"submodels": {} if submodels is None else submodels}
        inputs = build_inputs(sections, sources, covariates, species)
        self._build(inputs.project.species[0], inputs)
        emit_warnings(self, expects_map=covariates is not None)

    @classmethod
    def from_inputs(
        cls,
        species: str,
        inputs: Inputs,
        subsets: Sequence[SourceSubset] | None = None,
        held_cells: Callable[[Points], np.ndarray] | None = None,
    ) -> Self:
        """From sources already read. `subsets` default to all; `held_cells` masks cells to omit."""
        model = cls.__new__(cls)
        model._build(species, inputs, subsets, held_cells)
        return model

    def fit(self, *, seed: int | None = None, **keys: Any) -> Fit:
        """Sample the posterior until it meets the convergence rule.

        Parameters
        ----------
        seed : int, optional
            Of the sampler; by default the model's.
        **keys
            The keys of a project's ``[sampling]``: ``ess``, ``chains`` and ``max_draws``.

        Returns
        -------
        Fit
            If `converged` is false, it can be inspected, but predictions raise NotConvergedError.
        """
        sampling, seed = SamplingSettings.parse(keys), resolve_seed(seed, self.project.seed)
        return self.complete_fit(fit_metamodel(self, self.metamodel(), sampling, seed).fitted)

    def complete_fit(self, fitted: Fitted) -> Fit:
        """With its notices, and with what only a fit in memory has."""
        fit = fitted.fit
        if failures := fit.metadata.convergence.failures:
            emit_notice(f"{fit.species}: the fit did not converge ({'; '.join(failures)}).")
        fit.warn_if_relative()
        log_likelihood = partial(compute_log_likelihood, fitted)
        return replace(fit, stack=self.rasters.stack, compute_log_likelihood=log_likelihood)

    def to_numpyro(self) -> Callable[..., None]:
        """The density that `fit` samples, as a NumPyro model with no required argument.

        Returns
        -------
        callable
            Parameters are the sites ``PART.NAME``. Each source is a site of its name, with shape
            (site, visit) and zeros for visits that were not made. It is observed under MCMC, SVI
            and ``log_likelihood``, and simulated under ``Predictive``; the keyword ``observed``
            overrides that. A probability raster enters with its expected occurrences.
        """
        from isdm_gis.model.numpyro_model import run_model

        metamodel = self.metamodel()
        joint = metamodel.build_model(metamodel.weights) if metamodel.weights else self.naive.model
        return partial(run_model, joint)

    @cached_property
    def training(self) -> Training:
        """Of the model for the present."""
        return self.metamodel().training

    def metamodel(self, scenario: str | None = None) -> Metamodel:
        """A scenario's sub-models inform only that scenario. The others inform every map."""
        submodels = [
            submodel
            for submodel in self.submodels
            if submodel.settings.scenario in (None, scenario)
        ]
        return Metamodel(self.naive, submodels)

    def _build(
        self,
        species: str,
        inputs: Inputs,
        subsets: Sequence[SourceSubset] | None = None,
        held_cells: Callable[[Points], np.ndarray] | None = None,
    ) -> None:
        project = inputs.project
        subsets = [
            subset
            for subset in (inputs.subsets if subsets is None else subsets)
            if species in subset.survey.species
        ]
        if not subsets:
            raise InputError(UNLISTED)
        check_records(
            sum(len(subset.survey) for subset in subsets if subset.settings.role != "covariate")
        )
        sections = project.get_submodels(species)
        prior = read_prior_fit(sections)
        prior_metadata = prior.fit.metadata if prior and prior.settings.weight else None
        projected_crs = make_projected_crs(subset.survey.points for subset in subsets)
        projected_crs = (
            CRS(prior_metadata.projected_crs)
            if prior_metadata and prior_metadata.projected_crs
            else projected_crs
        )
        summaries = SurveyCovariates.from_subsets(
            species,
            project.model,
            [subset for subset in subsets if subset.settings.role == "covariate"],
        )
        for name in summaries.recipes.keys() & {*project.covariates, *project.model.formula.names}:
            raise InputError(f"'{name}' is the name of a source's summary. Rename the covariate.")
        rasters = summaries.add_to_rasters(select_surveyed_years(inputs, species), projected_crs)
        extractor = CovariateExtractor(
            project.covariates,
            rasters.stack,
            rasters.grid,
            projected_crs if project.spatial else None,
        )
        recipes = {name: serialize_recipe(recipe) for name, recipe in project.covariates.items()}
        if prior and prior_metadata:
            with add_error_context(f"sub-model '{prior.name}'"):
                if summaries.groups:
                    raise InputError(
                        "an earlier fit has no terms for a source in the role 'covariate'."
                    )
                prior.validate_compatibility(
                    species, project.model, recipes, inputs.surveys, sections.values()
                )

        gathered, ledgers, usage, layouts = [], [], [], {}
        for subset in subsets:
            with add_error_context(f"source '{subset.name}'"):
                records = subset.survey.select_species(species)
                if subset.settings.role != "covariate":
                    if records.presence_only:
                        sites = count_in_cells(subset, records, project, extractor, held_cells)
                    else:
                        sites = gather_sites(subset, records, project.model, extractor)
                    records = sites.records
                    gathered.append(sites)
                    layouts[subset.name] = _find_coordinate_columns(
                        subset.survey, project.sources[subset.source].survey
                    )
            ledgers.append(records.ledger.to_frame())
            usage.append(count_usage(subset, records.ledger.read, records.detections))

        prior_years = prior_metadata.years if prior_metadata else ()
        years = find_state_years(project, [sites.source for sites in gathered], prior_years)
        if project.model.is_dynamic:
            gathered = [expand_years(sites, years, extractor) for sites in gathered]
            validate_resurveys([sites.source for sites in gathered])
        sources = [summaries.add_to_sites(sites.source, sites.places) for sites in gathered]
        site_points = [sites.places for sites in gathered]

        cell_size = 0.0
        if grid := rasters.grid:
            cell_size = np.sqrt(compute_cell_areas(grid, np.array([grid.mask.size // 2]))[0])
        options, keys = TermOptions.from_settings(project.model, project.classes, cell_size), {}
        if prior and prior_metadata:
            predictors = dict(prior_metadata.predictors)
            keys = {label: levels.keys for label, levels in prior.fit.get_draws().levels.items()}
        else:
            predictors = dict(fit_predictors(project.model, sources, options))
            state = project.model.state
            predictors[state] = summaries.add_to_predictor(predictors[state], sources)
        model = JointModel.build(project.model, sources, options, predictors, keys)
        used = sort_by_dependency(
            drop_coordinate_names(model.state_names, project.spatial), project.covariates
        )
        training = Training(
            species=species,
            settings=project.model,
            sources=sources,
            site_points=site_points,
            options=options,
            model=model,
            extractor=extractor,
            mappable=not project.unmapped_reason,
            projected_crs=projected_crs,
            layouts={name: layout for name, layout in layouts.items() if layout},
            batches=build_record_batches(inputs.surveys, species),
            years=years,
            recipes={
                name: recipe
                for name, recipe in (recipes | summaries.recipes).items()
                if name in used
            },
        )
        if not prior_metadata:
            validate_source_overlap(training)
        extractors = {None: extractor} | {
            n: replace(extractor, stack=s) for n, s in rasters.scenarios.items()
        }
        submodels: list[Submodel] = [prior] if prior else []
        if sections:
            submodels += read_submodels(
                sections, _build_context(project, training, extractors), model.predictor
            )
        self.project, self.naive, self.submodels = project, training, submodels
        self.rasters, self.summaries = rasters, summaries  # with the summaries' block averages
        self.records = {sites.source.name: sites.records for sites in gathered}
        self.extractors = extractors  # by scenario; None is the present
        self.ledger, self.usage = pd.concat(ledgers, ignore_index=True), pd.DataFrame(usage)


def resolve_seed(seed: Any, default: int) -> int:
    if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
        raise InputError(f"seed = {seed!r}: a seed is an integer of 0 or more.")
    return default if seed is None else int(seed)


def _build_context(
    project: Specification, naive: Training, extractors: Mapping[str | None, CovariateExtractor]
) -> SubmodelContext:
    names, classes = project.model.formulas[OCCUPANCY].names, naive.model.predictor.levels
    sites = pd.concat([source.visited for source in naive.sources])[names]
    pairs = zip(naive.sources, naive.site_points, strict=True)
    typical = compute_typical_values(sites, classes)
    if naive.years and YEAR in typical and YEAR not in classes:
        typical[YEAR] = min(naive.years, key=lambda year: abs(year - sites[YEAR].mean()))
    return SubmodelContext(
        names=names,
        classes={*classes, *project.classes},
        typical=typical,
        year=max(naive.years, default=None),
        survey_points=[
            points[source.is_visited]
            for source, points in pairs
            if points and not source.presence_only
        ],
        extractors=extractors,
        unmapped_reason=project.unmapped_reason,
        seed=project.seed,
    )


def make_projected_crs(sources: Iterable[Points | None]) -> CRS | None:
    located = [points for points in sources if points is not None and not np.isnan(points.x).all()]
    if not located:
        return None
    together = [points.to_crs(located[0].crs) for points in located]
    x, y = np.hstack([(points.x, points.y) for points in together])
    return replace(located[0], x=x, y=y).make_equal_area_crs()


def count_usage(subset: SourceSubset, read: int, detections: np.ndarray) -> dict:
    return {
        "source": subset.name,
        "role": subset.settings.role,
        "read": read,
        "used": len(detections),
        "detected": np.count_nonzero(detections),
    }


def _find_coordinate_columns(
    survey: SurveyTable, settings: SurveySettings
) -> CoordinateColumns | None:
    points, raw = survey.points, survey.raw
    if points is None or raw.geometry is not None or not isinstance(settings, TableSettings):
        return None
    if points.crs == LONGITUDE_LATITUDE and not (settings.x or settings.y):
        return None
    x, y = find_coordinate_columns(raw, settings.x, settings.y, points.crs)
    return CoordinateColumns(x=x, y=y, crs=points.crs.to_wkt())
