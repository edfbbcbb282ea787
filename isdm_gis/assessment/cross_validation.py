"""Fitting without the held-out records, and predicting them."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
from pyproj import CRS

from isdm_gis.assessment.predictive import predict_counts, predict_detected
from isdm_gis.assessment.scores import (
    compute_auc_draws,
    compute_calibration_curve,
    compute_score_row,
    estimates,
)
from isdm_gis.assessment.settings import ALL_SOURCES, ValidationSettings
from isdm_gis.assessment.splits import Folds, Keys, compute_block_keys
from isdm_gis.core.errors import InputError, add_error_context
from isdm_gis.core.progress import suppress_notices
from isdm_gis.covariates.years import format_years
from isdm_gis.fit.build import Fitted, make_fit
from isdm_gis.fit.fit import Fit
from isdm_gis.fit.summaries import INTERVAL
from isdm_gis.geo.points import Points
from isdm_gis.model.formula import SITE, YEAR
from isdm_gis.modeling.community import Community, build_model
from isdm_gis.modeling.dynamics import build_history
from isdm_gis.modeling.fits import NAIVE
from isdm_gis.modeling.inputs import (
    UNLISTED,
    Inputs,
    SourceSubset,
    add_site_labels,
    read_years,
    select_subsets,
)
from isdm_gis.modeling.model import Model, make_projected_crs
from isdm_gis.modeling.pointwise import compute_location_keys
from isdm_gis.modeling.sites import gather_sites
from isdm_gis.surveys.table import SurveyTable

RECORD = "#record"


@dataclass(frozen=True)
class Split:
    """Drawn once from a reference's records, before thinning, and applied to any variant."""

    reference: Inputs
    scored: Mapping[str, np.ndarray]  # marks the reference's records, by source
    settings: ValidationSettings
    projected_crs: CRS | None
    folds: Folds

    @classmethod
    def draw(
        cls,
        reference: Inputs,
        settings: ValidationSettings,
        scored_in: Callable[[SurveyTable], np.ndarray | bool] = lambda survey: True,
    ) -> Self:
        surveys, sources = reference.surveys, reference.project.sources
        projected_crs = make_projected_crs(survey.points for survey in surveys.values())
        scored = {
            name: np.broadcast_to(sources[name].by_record and scored_in(survey), len(survey))
            for name, survey in surveys.items()
        }
        if not any(mask.any() for mask in scored.values()):
            raise InputError("there are no surveys with absences to hold out and score.")
        if settings.years:
            _validate_held_years(reference, scored, settings.years)
        drawn = [name for name, survey in surveys.items() if not survey.presence_only]
        sites = [_get_site_codes(reference, name) for name in drawn]
        firsts = np.cumsum([0, *(site.max() + 1 for site in sites)])
        points, blocks = zip(
            *(_compute_keys(reference, name, settings.block, projected_crs) for name in drawn),
            strict=True,
        )
        folds = Folds.draw(
            Keys(np.concatenate(points), np.concatenate(blocks) if settings.block else None),
            np.concatenate([site + first for site, first in zip(sites, firsts, strict=False)]),
            np.concatenate([scored[name] for name in drawn]),
            settings.shares,
            reference.project.seed,
        )
        return cls(reference, scored, settings, projected_crs, folds)

    @cached_property
    def fingerprint(self) -> tuple:
        """Equal for splits that were drawn alike."""
        return self.reference, *(zlib.crc32(mask.tobytes()) for mask in self.scored.values())

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self.settings.shares)))

    def prepare(self, species: str, inputs: Inputs, fold: int) -> Model:
        return Model.from_inputs(species, inputs, *self.select_training(inputs, fold))

    def select_training(
        self, inputs: Inputs, fold: int
    ) -> tuple[list[SourceSubset], Callable[[Points], np.ndarray] | None]:
        """The variant `inputs` less each site, or year, in the fold, and a mask of its cells."""
        held = {}
        for name in inputs.surveys:
            held[name] = self._find_fold_records(inputs, name, fold)
            if not self.settings.years:
                site = _get_site_codes(inputs, name)
                held[name] = np.bincount(site, held[name])[site] > 0

        def held_cells(centres: Points) -> np.ndarray:
            assert self.settings.block is not None
            assert self.projected_crs is not None
            blocks = compute_block_keys(centres, self.settings.block, self.projected_crs)
            return self.folds.find_block_folds(blocks) == fold

        subsets = select_subsets(inputs.project, inputs.surveys, held)
        return subsets, held_cells if self.settings.block else None

    def predict(
        self, model: Model, fitted: Fitted, inputs: Inputs, fold: int
    ) -> Iterator[tuple[pd.DataFrame, np.ndarray]]:
        """By source: the fold's records, and draws of their chance of a detection."""
        project, training = inputs.project, fitted.training
        surveys, others, units = {}, {}, {}
        for name in [name for name in self.reference.surveys if name in inputs.surveys]:
            survey, keys = self.reference.surveys[name], self._compute_keys(self.reference, name)
            # The variant may need columns that the reference did not.
            table = _add_columns(survey, inputs.surveys[name].covariates)
            table = table.assign(**{RECORD: np.arange(len(survey))})
            surveys[name], units[name] = (
                replace(survey, covariates=table, max_missing=1),
                self.folds.find_units(keys),
            )
            others[name] = ~(
                self.scored[name] & self._find_fold_records(self.reference, name, fold)
            )
        for subset in select_subsets(project, surveys, others, thin=False):
            if (
                subset.name not in training.model.observation
                or training.species not in subset.survey.species
            ):
                continue
            with add_error_context(f"source '{subset.name}'"):
                records = subset.survey.select_species(training.species)
                sites = gather_sites(subset, records, project.model, training.extractor)
            source = model.summaries.add_to_sites(sites.source, sites.places)
            history = None
            if project.model.is_dynamic:
                last_year = max(training.years[-1], int(source.sites[YEAR].max()))
                years = range(min(training.years[0], int(source.sites[YEAR].min())), last_year + 1)
                history = build_history(sites, years, training.extractor)
            draws = predict_detected(fitted.fit, source, history)
            record = sites.records.covariates[RECORD].to_numpy()
            table = pd.DataFrame(
                {
                    "source": subset.source,
                    "record": record,
                    "line": sites.records.covariates.index,
                    "fold": fold,
                    "summary_covariates": "exact" if fitted.fit.metadata.summaries else "none",
                    "unit": units[subset.source][record],
                    "observed": source.detections > 0,
                    "predicted": draws.mean(axis=0, dtype=float),
                    **predict_counts(fitted.fit, source),
                }
            )
            is_known = table["predicted"].notna().to_numpy()
            yield table[is_known].set_index(["source", "record"]), draws[:, is_known]

    def _find_fold_records(self, inputs: Inputs, name: str, fold: int) -> np.ndarray:
        if self.settings.years:
            return _find_held_years(inputs.surveys[name], self.settings.years)
        return self.folds.find_folds(self._compute_keys(inputs, name)) == fold

    def _compute_keys(self, inputs: Inputs, name: str) -> Keys:
        return _compute_keys(inputs, name, self.settings.block, self.projected_crs)


def _find_held_years(survey: SurveyTable, years: tuple[int, int]) -> np.ndarray:
    with add_error_context(f"validation.years: source '{survey.name}'"):
        values = read_years(survey)
    return (values >= years[0]) & (values <= years[1])


def _validate_held_years(
    reference: Inputs, scored: Mapping[str, np.ndarray], years: tuple[int, int]
) -> None:
    with add_error_context("validation.years"):
        surveyed = np.concatenate([read_years(reference.surveys[n])[m] for n, m in scored.items()])
    is_held, rule = (surveyed >= years[0]) & (surveyed <= years[1]), None
    if is_held.all() or not is_held.any():
        rule = "It must hold out some of the surveys, and leave others to fit."
    elif reference.project.model.is_dynamic and years[0] <= surveyed.min():
        rule = "A dynamic model predicts forwards, so it needs its first year."
    if rule:
        raise InputError(
            f"validation.years is {list(years)}, and the surveys are of "
            f"{format_years(np.unique(surveyed).astype(int))}. {rule}"
        )


def _add_columns(survey: SurveyTable, template: pd.DataFrame) -> pd.DataFrame:
    """The survey's covariates, with every column of `template` parsed as it is there."""
    if SITE in template and SITE not in survey.covariates:
        survey = add_site_labels(survey)
    table, raw = survey.covariates.copy(deep=False), survey.raw
    for name, dtype in template.dtypes.items():
        if name not in table or table[name].dtype != dtype:
            is_text = pd.api.types.is_string_dtype(dtype)
            table[name] = (raw.class_labels if is_text else raw.values)(str(name)).array
    return table


def _compute_keys(
    inputs: Inputs, name: str, block: float | None, projected_crs: CRS | None
) -> Keys:
    """A record without coordinates has a place of its own, by its source and line."""
    survey, grid = inputs.surveys[name], inputs.rasters.grid
    by_line = survey.covariates.index.to_numpy() + (zlib.crc32(name.encode()) + 0.5) * 1j
    if (points := survey.points) is None:
        return Keys(by_line)
    keys = np.where(np.isnan(points.x), by_line, compute_location_keys(points))
    if not (block and projected_crs):
        return Keys(keys)
    if grid and survey.presence_only:
        # A cell that lost some of its records would count as poorer than it is.
        points = grid.get_cell_centres(grid.find_cells(points))
    return Keys(keys, compute_block_keys(points, block, projected_crs))


def _get_site_codes(inputs: Inputs, name: str) -> np.ndarray:
    """Unlike the model's sites, these span years."""
    survey, grid = inputs.surveys[name], inputs.rasters.grid
    source = inputs.project.sources[name]
    if source.observation.site_by_cell and grid and survey.points:
        return pd.factorize(grid.find_cells(survey.points))[0]
    return np.arange(len(survey)) if survey.site is None else pd.factorize(survey.site)[0]


@dataclass(frozen=True)
class HeldOut:
    """A model's predictions over all folds, with the fit and the sources' use in the first."""

    predictions: pd.DataFrame
    draws: np.ndarray  # of the predictions, as (draw, record), where they were asked for
    fit: Fit
    usage: pd.DataFrame


@dataclass(frozen=True, eq=False)
class FoldFits:
    """With `naive`, of the model without its sub-models."""

    species: str
    inputs: Inputs
    split: Split
    draws: int = 0
    naive: bool = False

    def jobs(self) -> dict[Any, partial]:
        job = partial(
            _predict, self.species, self.inputs, self.split, draws=self.draws, naive=self.naive
        )
        return {self._get_key(fold): partial(job, fold=fold) for fold in self.split}

    def _get_key(self, fold: int) -> tuple:
        """The species of a community share one job."""
        if self.inputs.project.model.community:
            return self.inputs, self.split.fingerprint, fold
        return self, fold

    def held_out(self, outcomes: Mapping[Any, Any]) -> HeldOut:
        results = [outcomes[self._get_key(fold)] for fold in self.split]
        for error in filter(None, (result.error for result in results)):
            raise error
        if not all(folds := [result.value.get(self.species) for result in results]):
            raise InputError(f"with a fold held out, {UNLISTED}")
        tables, draws = ([subset for fold in folds for subset in fold[i]] for i in (0, 1))
        if not sum(map(len, tables)):
            raise InputError(
                "no held-out record is of a source in the likelihood, and of classes that the "
                "other records have, so none is scored. To predict new years, replace C(year) "
                "with (1 | year)."
            )
        return HeldOut(pd.concat(tables), np.hstack(draws), *folds[0][2])


def validate_inputs(species: str, inputs: Inputs) -> None:
    with suppress_notices():
        build_model(species, inputs)


def _predict(
    species: str, inputs: Inputs, split: Split, *, fold: int, draws: int, naive: bool
) -> dict[str, tuple[list[pd.DataFrame], list[np.ndarray], tuple[Fit, pd.DataFrame] | None]]:
    """By species: `species` itself, or all of its community."""
    project, results = inputs.project, {}
    with add_error_context(f"with fold {fold + 1} held out"), suppress_notices():
        if project.model.community:
            community = Community.from_inputs(inputs, *split.select_training(inputs, fold))
            members = community.sample(project.sampling, project.seed).members
        else:
            model = split.prepare(species, inputs, fold)
            training = model.naive if naive else model.training
            members = {species: (model, make_fit(training, project.sampling, project.seed))}
        for name, (model, fitted) in members.items():
            fitted.fit.require_convergence()
            tables, thinned = [], []
            for table, probabilities in split.predict(model, fitted, inputs, fold):
                tables.append(table)
                thinned.append(
                    probabilities[np.linspace(0, len(probabilities) - 1, draws).astype(int)]
                )
            results[name] = tables, thinned, None if fold else (fitted.fit, model.usage)
    return results


@dataclass(frozen=True)
class Validation:
    """Tables with a `species` column. `predictions` has a row a record, and is never written."""

    scores: pd.DataFrame
    calibration: pd.DataFrame
    predictions: pd.DataFrame

    @classmethod
    def from_predictions(
        cls, by_species: dict[str, pd.DataFrame], schemes: Mapping[str, str]
    ) -> Validation:
        predictions = pd.concat(by_species, names=["species"]).reset_index()
        scores, curves = [], {}
        for species, records in by_species.items():
            sources = list(records.groupby("source", sort=False))
            for source, rows in [*sources, *[(ALL_SOURCES, records)] * (len(sources) > 1)]:
                labels = {"species": species, "source": source, "held_out": schemes[species]}
                scores.append(
                    labels
                    | compute_score_row(rows)
                    | {"summary_covariates": rows["summary_covariates"].min()}
                )
                curves[species, source] = compute_calibration_curve(rows)
        calibration = pd.concat(curves, names=["species", "source", "tenth"]).reset_index()
        return cls(pd.DataFrame(scores), calibration.astype({"tenth": int}), predictions)


def compare_with_naive(held: Mapping[str, HeldOut]) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
    """Each model's scores with their changes from the naive model's, and its draws of AUC."""
    rows, auc, naive = [], {}, estimates(held[NAIVE].predictions)
    for label, held_out in held.items():
        auc[label] = compute_auc_draws(
            held_out.predictions["observed"].to_numpy(bool), held_out.draws
        )
        lower, upper = np.quantile(auc[label], INTERVAL)
        row = {"model": label, "records": len(held_out.predictions)}
        row |= {"auc_mean": auc[label].mean(), "auc_lower": lower, "auc_upper": upper}
        for name, score in estimates(held_out.predictions).items():
            gain = score - naive[name]
            row |= {
                name: score.value,
                f"{name}_change": gain.value,
                f"{name}_change_se": gain.error,
            }
        rows.append(row)
    return pd.DataFrame(rows), auc
