"""An earlier fit as the prior of a new one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from isdm_gis.core.errors import InputError, format_names
from isdm_gis.core.progress import emit_notice
from isdm_gis.covariates.extract import CovariateExtractor
from isdm_gis.covariates.years import select_year
from isdm_gis.fit.fit import Fit, load_fit
from isdm_gis.fit.metadata import RecordBatch
from isdm_gis.inference.layout import MAX_DENSE_LEVELS, MAX_DENSE_TERM_LEVELS
from isdm_gis.model.formula import parse_formula
from isdm_gis.model.joint import JointModel
from isdm_gis.model.likelihoods.constraints import NormalConstraint
from isdm_gis.model.parameters import Hyperparameter, Parameter, make_log_normal, qualify
from isdm_gis.model.prediction import PredictorDraws
from isdm_gis.model.settings import OCCUPANCY, ModelSettings
from isdm_gis.model.terms.hsgp import compute_matern_spectrum
from isdm_gis.submodels.base import Submodel
from isdm_gis.submodels.settings import BaseSubmodelSettings, PriorFitSettings
from isdm_gis.surveys.table import SurveyTable

DRAWS_PER_COEFFICIENT = 4
FLAT_SD = 1e3
# The digest of fewer distinct places could be searched for their coordinates.
MIN_DIGEST_LOCATIONS = 10
MIXERS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))  # SplitMix64's


@dataclass(frozen=True, eq=False)
class PriorFit(Submodel):
    fit: Fit

    @classmethod
    def read(cls, name: str, settings: PriorFitSettings) -> Self:
        fit = load_fit(settings.fit)
        metadata = fit.metadata
        if not fit.converged:
            raise InputError(f"{settings.fit} did not converge, so it cannot be a prior.")
        if metadata.summaries:
            raise InputError(
                f"{settings.fit} takes other sources' records as covariates, so it cannot be a "
                "prior. Fit the old and the new records together."
            )
        if informed := [n for n, entry in metadata.submodels.items() if entry["scenario"]]:
            raise InputError(
                f"{settings.fit} holds the sub-model {format_names(informed)}, which is only for "
                "its scenario. Give the fit.nc in the species' own folder."
            )
        if fit.get_draws().draw_count < DRAWS_PER_COEFFICIENT * metadata.predictor.column_count:
            raise InputError(
                f"{settings.fit} has {fit.get_draws().draw_count:,} draws, too few to know how its "
                f"{metadata.predictor.column_count} coefficients vary together. Fit it again with "
                f"sampling.ess = {DRAWS_PER_COEFFICIENT * metadata.predictor.column_count}."
            )
        return cls(name, settings, pd.DataFrame(), fit)

    def validate_compatibility(
        self,
        species: str,
        model: ModelSettings,
        recipes: Mapping[str, Mapping[str, Any]],
        surveys: Mapping[str, SurveyTable],
        others: Iterable[BaseSubmodelSettings],
    ) -> None:
        assert isinstance(self.settings, PriorFitSettings)
        metadata = self.fit.metadata
        if metadata.species.casefold() != (self.settings.fitted_as or species).casefold():
            raise InputError(
                f"it is a fit of {metadata.species}. If that is this species under another name, "
                f'add fitted_as = "{metadata.species}".'
            )
        if metadata.has_abundance:
            raise InputError("it is a fit of model.abundance, which cannot be a prior. Remove it.")
        if _normalize_formula(metadata.formula) != _normalize_formula(model.state_formula):
            raise InputError(
                f"it lends its terms to the new fit, so model.occupancy must be "
                f"'{metadata.formula}'."
            )
        validate_no_reuse(surveys, species, metadata.batches)
        for other in others:
            if other.weight and [file.name for file in other.files] in self._included_files:
                raise InputError(
                    f"it already holds the sub-model in {other.files[0].name}, which would count "
                    "twice. Leave that out."
                )
        if changed := [
            name for name, recipe in metadata.recipes.items() if recipe != recipes.get(name)
        ]:
            emit_notice(
                f"{format_names(changed)} had other files or keys in the earlier fit. Check that "
                "units and meaning are the same."
            )

    def add_to(self, model: JointModel, weight: float, *, imputed: bool) -> JointModel:
        """The prior becomes posterior^weight × prior^(1 - weight), both taken as normal.

        Dense coefficients and coarse lattices keep their correlations. The levels of larger
        indexed terms are taken as independent, which errs towards wider intervals.
        """
        previous, parameters = self.fit.get_draws(), list[Parameter]()
        budget = previous.draw_count // DRAWS_PER_COEFFICIENT - len(previous.coefficients)
        budget, names, blocks = min(budget, MAX_DENSE_LEVELS), [], []
        for parameter in model.parameters[OCCUPANCY]:
            typical = [each.prior.typical_value for each in parameter.hyperparameters]
            if parameter.keys is None:
                draws = np.array([previous.hyperparameters[label] for label in parameter.labels])
                index, sd = np.arange(parameter.size), parameter.compute_sd(typical)
                parameters += _flatten_prior(parameter, previous.hyperparameters)
            else:
                keys, draws = previous.levels[parameter.name]
                index = np.searchsorted(parameter.keys, keys)
                is_joint = parameter.size <= min(budget, MAX_DENSE_TERM_LEVELS)
                parameter = _carry_levels(parameter, previous, index, weight, is_joint=is_joint)
                parameters.append(parameter)
                if not is_joint:
                    continue
                budget -= parameter.size
                sd = np.full(len(index), parameter.hyperparameters[0].prior.typical_value)
            names.append(qualify(OCCUPANCY, parameter.name))
            blocks.append((np.eye(parameter.size)[index], draws, sd))
        selections, *columns = zip(*blocks, strict=True)
        draws, sd = (np.concatenate(values, dtype=float) for values in columns)
        size, count = draws.shape
        # The inverse of a sample's covariance overstates the precision by this much.
        precision = np.linalg.inv(np.atleast_2d(np.cov(draws))) * (count - size - 2) / (count - 1)
        covariance = np.linalg.inv(weight * precision + (1 - weight) * np.diag(sd**-2))
        mean = covariance @ (weight * precision @ draws.mean(axis=1))
        matrix, data = NormalConstraint.whiten(block_diag(*selections), mean, covariance, 1)
        model = replace(model, parameters={**model.parameters, OCCUPANCY: parameters})
        return model.add_factor(self.name, NormalConstraint(), matrix, data, tuple(names))

    def disagreement(
        self, naive: Fit, naive_map: np.ndarray, extractor: CovariateExtractor
    ) -> np.ndarray:
        assert extractor.stack is not None
        return self.fit.predict(select_year(extractor.stack))["occupancy"].to_numpy() - naive_map

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"holds": self._included_files}

    @property
    def _included_files(self) -> list[list[str]]:
        """The files of the rasters and experiments that have gone into it."""
        return [
            files
            for entry in self.fit.metadata.submodels.values()
            for files in entry.get("holds", [entry["files"]])
            if entry["weight"]
        ]


def _summarize_hyperparameter(name: str, terms: Mapping[str, np.ndarray]) -> Hyperparameter:
    logs = np.log(terms[name])
    return Hyperparameter(name, make_log_normal(float(np.exp(logs.mean())), float(logs.std())))


def _flatten_prior(parameter: Parameter, terms: Mapping[str, np.ndarray]) -> list[Parameter]:
    flat = Parameter(
        parameter.name, parameter.labels, sd=FLAT_SD, is_reported=parameter.is_reported
    )
    names = [hyperparameter.name for hyperparameter in parameter.hyperparameters]
    if parameter.spectrum is not compute_matern_spectrum or not terms.keys() >= {*names}:
        return [flat]
    # The field beyond the surveys is drawn with these.
    carried = tuple(_summarize_hyperparameter(name, terms) for name in names)
    return [flat, Parameter(f"{parameter.name} exterior", hyperparameters=carried)]


def _carry_levels(
    parameter: Parameter,
    previous: PredictorDraws,
    index: np.ndarray,
    weight: float,
    *,
    is_joint: bool,
) -> Parameter:
    """With the previous fit's SD, and its posterior as the prior of the levels at `index`."""
    name, draws = parameter.hyperparameters[0].name, previous.levels[parameter.name].values
    hyperparameter = _summarize_hyperparameter(name, previous.hyperparameters)
    scale, mean, sd = (
        hyperparameter.prior.typical_value,
        np.zeros(parameter.size),
        np.ones(parameter.size),
    )
    if is_joint:
        sd[index] = FLAT_SD
    else:
        precision = weight / draws.var(axis=1)
        variance = 1 / (precision + (1 - weight) / scale**2)
        mean[index], sd[index] = variance * precision * draws.mean(axis=1), variance**0.5 / scale
    return replace(parameter, mean=mean, sd=sd, hyperparameters=(hyperparameter,))


def _normalize_formula(text: str) -> set:
    """A formula without its spelling and order."""
    formula = parse_formula(text)
    specs = *formula.products, *formula.smooths, *formula.random_effects
    return {replace(spec, label="") for spec in specs}  # type: ignore[type-var]


def build_record_batches(surveys: Mapping[str, SurveyTable], species: str) -> list[RecordBatch]:
    return [
        RecordBatch(
            source=name,
            file=survey.raw.path.name,
            year=year,
            records=len(sums),
            digest=str(sums[-1]) if place_count >= MIN_DIGEST_LOCATIONS else None,
        )
        for name, survey in surveys.items()
        for year, sums, place_count in _iterate_digests(survey, species)
    ]


def validate_no_reuse(
    surveys: Mapping[str, SurveyTable], species: str, used: Sequence[RecordBatch]
) -> None:
    """A source is known by its records, also with more added below, or by its name and years."""
    for name, survey in surveys.items():
        for year, sums, _ in _iterate_digests(survey, species):
            when = "" if year is None else f" of {year}"
            for batch in used:
                if batch.records <= len(sums) and batch.digest == str(sums[batch.records - 1]):
                    raise InputError(
                        f"it has already used {batch.records:,} records{when} that are in the "
                        f"source '{name}', and they would count twice. Leave that source out, or "
                        "keep only its new records with 'years' or 'keep'."
                    )
            for batch in used:
                same_file = batch.file == survey.raw.path.name
                overlap = same_file if None in (year, batch.year) else batch.year == year
                if batch.source == name and overlap:
                    raise InputError(
                        f"it has already used a source called '{name}'{when}, from {batch.file}, "
                        "and records must not count twice. Keep only the new ones with 'years' or "
                        "'keep'. If all are new, give the source another name."
                    )


def _iterate_digests(
    survey: SurveyTable, species: str
) -> Iterator[tuple[int | None, np.ndarray, int]]:
    """By year, the running sum of its records' hashes, and their count of distinct places.

    The last sum does not depend on the records' order.
    """
    if species not in survey.species:
        return
    outcome, points = survey.outcomes[species], survey.points
    numbers = survey.covariates.select_dtypes("number").drop(columns="year", errors="ignore")
    where = [numbers[name] for name in sorted(numbers)] if points is None else [points.x, points.y]
    hashes = np.zeros(len(survey), np.uint64)
    for values in [*where, outcome.detections, outcome.trials]:
        hashes += np.nan_to_num(np.asarray(values, float).round(5) + 0.0).view(np.uint64) + 1
        for shift, factor in MIXERS:
            hashes = (hashes ^ (hashes >> shift)) * np.uint64(factor)
    years = pd.to_numeric(
        survey.covariates.get("year", pd.Series(np.nan, range(len(hashes)))), "coerce"
    )
    codes, unique_years = pd.factorize(years.to_numpy(float, na_value=np.nan), sort=True)
    for code in np.unique(codes[outcome.usable]):
        rows = outcome.usable & (codes == code)
        yield (
            None if code < 0 else int(unique_years[code]),
            hashes[rows].cumsum(),
            int(rows.sum())
            if points is None
            else len(pd.unique(points.x[rows] + 1j * points.y[rows])),
        )
