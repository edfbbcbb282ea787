"""The verdict on a map's reliability. docs/report.md states each rule."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from isdm_gis.assessment.settings import ALL_SOURCES
from isdm_gis.core.errors import InputError, format_names
from isdm_gis.inference.diagnostics import Convergence
from isdm_gis.planning.reliability import UNRELIABLE
from isdm_gis.planning.results import SpeciesResults, StoredPlan
from isdm_gis.planning.summary import MapSummary, RunSummary, ScenarioSummary
from isdm_gis.report.data import ReportData
from isdm_gis.report.formatting import format_number, format_percent, round_down

CAUTION_EXTRAPOLATED, BAD_EXTRAPOLATED = 0.05, 0.5
CAUTION_FAR_FRACTION = 0.25
MIN_FAR_KM = 20
MIN_DETECTIONS = 20
# Miscalibration needs both a small p-value and an error of this fraction of the detections.
MAX_P_VALUE, CAUTION_ERROR, BAD_ERROR = 0.01, 0.15, 0.5
WEAK_AUC = 0.6
COUNT_BIAS_SES = 3
MAX_BORROWED_SHARE = 0.5


class Level(IntEnum):
    GOOD = 0
    UNTESTED = 1
    CAUTION = 2
    BAD = 3


@dataclass(frozen=True)
class Finding:
    """`answer` stands alone in a few words."""

    question: str
    level: Level
    answer: str
    details: tuple[str, ...]


HEADLINES = {
    Level.GOOD: "This {} passed every check.",
    Level.UNTESTED: "No problem was found, but this {} is not proven on held-out records.",
    Level.CAUTION: "Use this {} with care.",
    Level.BAD: "Do not rely on this {} as it stands.",
}

LABELS = {
    Level.GOOD: "passed",
    Level.UNTESTED: "untested",
    Level.CAUTION: "use with care",
    Level.BAD: UNRELIABLE,
}


@dataclass(frozen=True)
class Verdict:
    """`scenarios` are judged apart, so that an extreme one does not lower the present's level."""

    subject: str
    findings: list[Finding]
    scenarios: dict[str, list[Finding]]

    @classmethod
    def from_results(cls, species: SpeciesResults) -> Self:
        return cls.from_data(ReportData(species, None))

    @classmethod
    def from_data(cls, data: ReportData) -> Self:
        summary = data.summary
        findings, subject = [_check_convergence(summary)], "map" if summary.mapped else "fit"
        if not summary.converged:
            return cls(subject, findings, {})
        dominance = [*_check_prior_dominance(data)] if summary.mapped else []
        is_dominated = any(finding.level == Level.BAD for finding in dominance)
        findings += [_check_calibration(data), *_check_counts(data.scores), *dominance]
        findings += _check_borrowing(data)
        findings += [] if is_dominated else [_check_scale(summary)]
        findings += [_check_extrapolation(data)] if summary.mapped else []
        findings += [*_check_goodness_of_fit(summary), *_check_conflicts(summary)]
        scenarios = {
            name: [*_check_scenario(scenario)] for name, scenario in summary.scenarios.items()
        }
        return cls(subject, findings, scenarios)

    @property
    def level(self) -> Level:
        return max(finding.level for finding in self.findings)

    @property
    def headline(self) -> str:
        text = HEADLINES[self.level].format(self.subject)
        doubtful = [
            name for name in self.scenarios if self.get_scenario_level(name) >= Level.CAUTION
        ]
        if doubtful:
            text += f" See also the warnings on the scenario {format_names(doubtful)}."
        return text

    @property
    def warning(self) -> str | None:
        """The headline with its reasons, where there is cause for care."""
        reasons = [finding.answer for finding in self.findings if finding.level >= Level.CAUTION]
        doubtful = any(self.get_scenario_level(name) >= Level.CAUTION for name in self.scenarios)
        return (
            " ".join([self.headline, *map("{}.".format, reasons)]) if reasons or doubtful else None
        )

    def get_labels(self) -> dict[str, str]:
        """Return the labels for tables by scenario, where the present is ""."""
        return {name: LABELS[self.get_level(name)] for name in ("", *self.scenarios)}

    def get_level(self, scenario: str) -> Level:
        """Return the worse of the scenario's level and the present's."""
        return max(self.level, self.get_scenario_level(scenario))

    def get_scenario_level(self, name: str) -> Level:
        return max((f.level for f in self.scenarios.get(name, ())), default=Level.GOOD)


def list_lowered_verdicts(plan: StoredPlan, species: Iterable[SpeciesResults]) -> list[str]:
    """Name the species that now call for more care than `plan` states."""
    levels = {label: max(level, Level.UNTESTED) for level, label in LABELS.items()}
    lowered = []
    for results in filter(plan.was_made_from, species):
        verdict = Verdict.from_results(results)
        # A version 1 plan states no verdict, and exports every species.
        if any(
            verdict.get_level(scenario) > levels.get(row.get("verdict", ""), Level.CAUTION)
            for scenario, row in plan.get_totals(results.name).items()
        ):
            lowered.append(results.name)
    return lowered


def _check_convergence(summary: RunSummary) -> Finding:
    question, convergence = "Did the sampler converge?", Convergence(**summary.convergence)
    if convergence.failures:
        text = (
            f"{'; '.join(convergence.failures)}. Nothing is mapped. Try fewer terms or a lower k, "
            "a source with repeat visits, or a higher sampling.max_draws."
        )
        return Finding(question, Level.BAD, "Not converged", (text[0].upper() + text[1:],))
    text = (
        f"At least {convergence.bulk_ess:,.0f} effective draws, R-hat at most "
        f"{convergence.r_hat:.3f}, and {format_percent(convergence.divergent_share)} of draws "
        "diverged."
    )
    return Finding(question, Level.GOOD, "Converged", (text,))


def _check_calibration(data: ReportData) -> Finding:
    question, scores = "Is it calibrated?", data.scores
    if scores.empty:
        text = "No records were held out, so nothing shows that it predicts new places."
        hint = "Add [validation] to the project, or run isdm validate into the same directory."
        return Finding(
            question, Level.UNTESTED, "Not tested on held-out records", (f"{text} {hint}",)
        )
    curves = data.calibration
    judged = [
        (*_judge_source(row, curves[curves["source"] == row["source"]]), row["source"])
        for row in scores.to_dict("records")
    ]
    # A source with too few detections to judge does not cancel the others' test.
    tested = [judgement for judgement in judged if judgement[0] != Level.UNTESTED] or judged
    level, answer, *_ = max(tested, key=lambda judgement: judgement[0])
    several = len(judged) > 1
    details = [
        f"{'All sources' if several and source == ALL_SOURCES else source}: {text}"
        for _, _, text, source in judged
    ]
    if "blocks" not in scores["held_out"].iloc[0] and level == Level.GOOD:
        details.append("This says little of places far from surveys, unless blocks were held out.")
    return Finding(question, level, answer, tuple(details))


def _judge_source(score: Mapping[Any, Any], curve: pd.DataFrame) -> tuple[Level, str, str]:
    detected, records, auc = int(score["detected"]), int(score["records"]), score["auc"]
    text = f"{detected:,} of {records:,} held-out records had a detection, against "
    text += f"{format_number(score['expected'])} expected"
    if min(detected, records - detected) < MIN_DETECTIONS or curve.empty:
        return Level.UNTESTED, "Too few held-out records to tell", f"{text}: too few to judge."
    text += f"; AUC {auc:.2f}."
    size, probability = curve["records"], curve["predicted"].clip(1e-6, 1 - 1e-6)
    errors = curve["observed"] - probability
    misfit = curve["effective_records"] * errors**2 / (probability * (1 - probability))
    relative_error = (size * errors.abs()).sum() / min(detected, records - detected)
    if chdtrc(len(curve), misfit.sum()) < MAX_P_VALUE and relative_error > CAUTION_ERROR:
        text += (
            f" From the least likely records to the most, predictions miss by "
            f"{relative_error:.0%} of the {'' if 2 * detected <= records else 'non-'}detections, "
            "more than luck explains."
        )
        level = Level.BAD if relative_error > BAD_ERROR else Level.CAUTION
        return level, "Miscalibrated on held-out records", text
    if auc < WEAK_AUC:
        return Level.CAUTION, "Calibrated, but it barely tells places apart", text
    return Level.GOOD, "Calibrated on held-out records", text


def _check_prior_dominance(data: ReportData) -> Iterator[Finding]:
    question = "Do the data determine it?"
    try:
        reason = data.species.map_uncertainty.explain_prior_dominance()
    except InputError as error:  # results may be shared without their covariates
        yield Finding(question, Level.UNTESTED, "Influence of the prior not checked", (str(error),))
        return
    if reason:
        text = (
            f"The map reflects the prior more than the records: {reason}. Use it neither as "
            "probabilities nor to rank places. Add surveys, or fit fewer terms."
        )
        yield Finding(question, Level.BAD, "Dominated by the prior", (text,))


def _check_borrowing(data: ReportData) -> Iterator[Finding]:
    question = "How much is borrowed from other species?"
    if not (community := data.species.fit.metadata.community):
        return
    share = community.borrowed_share
    text = (
        f"It was fitted in a community of {community.species_count:,} species. "
        f"{format_percent(share).capitalize()} of the information on its response to the "
        "covariates comes from the other species."
    )
    if not any(source.sites_detected for source in data.summary.sources.values()):
        text = f"It was never detected, so no record shows where it lives. {text}"
        yield Finding(question, Level.BAD, "Never detected, so borrowed", (text,))
    elif share > MAX_BORROWED_SHARE:
        text += " That is sound only if it responds as they do."
        yield Finding(question, Level.CAUTION, "Mostly borrowed from the community", (text,))
    else:
        yield Finding(question, Level.GOOD, "Mostly from its own records", (text,))


def _check_scale(summary: RunSummary) -> Finding:
    if summary.abundance_scale:
        return _check_abundance_scale(summary)
    question = "Absolute or relative occupancy?"
    if reason := summary.why_relative:
        text = (
            f"The data cannot tell absence from a missed animal, as {reason}. Use the values to "
            "rank places, and not as probabilities or areas."
        )
        return Finding(question, Level.CAUTION, "Relative occupancy only", (text,))
    text = "A value is the probability that the species lives at one survey site."
    return Finding(question, Level.GOOD, "Absolute occupancy", (text,))


def _check_abundance_scale(summary: RunSummary) -> Finding:
    question = "Absolute or relative abundance?"
    if reason := summary.why_relative:
        text = (
            f"The data cannot tell few individuals from many that are missed, as {reason}. "
            "Abundance is a multiple of a typical site's. Use it and occupancy to compare places, "
            "and not as numbers, probabilities or areas."
        )
        return Finding(question, Level.CAUTION, "Relative abundance only", (text,))
    text = (
        "Abundance is the expected number of individuals at one survey site. Its level holds only "
        "if none enters or leaves between visits, and none is counted twice."
    )
    return Finding(question, Level.GOOD, "Absolute abundance", (text,))


def _check_counts(scores: pd.DataFrame) -> Iterator[Finding]:
    """Only a bias is reported: `_check_calibration` has the verdict on too few records."""
    for row in scores.to_dict("records") if "count_bias" in scores else ():
        counted, expected = row["individuals"], row["individuals_expected"]
        is_significant = abs(row["count_bias"]) > COUNT_BIAS_SES * row["count_bias_se"]
        if is_significant and abs(counted - expected) > CAUTION_ERROR * counted:
            text = (
                f"{row['source']}: {counted:,.0f} individuals were counted in the held-out "
                f"records, against {format_number(expected)} expected."
            )
            answer = "Biased on held-out counts"
            yield Finding("Does it predict counts?", Level.CAUTION, answer, (text,))


def _judge_extrapolation(summary: MapSummary | ScenarioSummary) -> tuple[Level, str, str]:
    fraction = summary.extrapolated_share or 0
    text = (
        f"{format_percent(fraction).capitalize()} of cells have a covariate outside the "
        "surveyed range."
    )
    # On a log scale, a few such cells can hold most of a total.
    if (held := summary.abundance_extrapolated_share or 0) > fraction:
        fraction, text = held, f"{text} They hold {format_percent(held)} of the mapped abundance."
    level = Level.CAUTION if fraction > CAUTION_EXTRAPOLATED else Level.GOOD
    return (
        Level.BAD if fraction > BAD_EXTRAPOLATED else level,
        f"{format_percent(fraction)} extrapolated",
        text,
    )


def _check_extrapolation(data: ReportData) -> Finding:
    assert data.summary.map
    level, answer, text = _judge_extrapolation(data.summary.map)
    assert data.survey_distance
    band = data.survey_distance
    if len(distances := band.values[~np.isnan(band.values)]):
        far = compute_far_km(band.size_km)
        fraction = float((distances > far).mean())
        text += f" {format_percent(fraction).capitalize()} are over {far:,g} km from any survey."
        if fraction > CAUTION_FAR_FRACTION:
            level, answer = (
                max(level, Level.CAUTION),
                f"{answer}, {format_percent(fraction)} far from surveys",
            )
            text += " There, the map assumes that the species behaves as it does where surveyed."
    return Finding("How much is extrapolated?", level, answer, (text,))


def compute_far_km(size_km: tuple[float, float]) -> float:
    """What counts as far from a survey on a map of this size."""
    return round_down(max(float(np.hypot(*size_km)) / 20, MIN_FAR_KM))


def _check_goodness_of_fit(summary: RunSummary) -> Iterator[Finding]:
    question = "Does it fit its own records?"
    if not summary.checks:
        return
    if warnings := summary.checks.warnings:
        details = tuple(text[0].upper() + text[1:] for text in warnings)
        yield Finding(question, Level.CAUTION, "Some misfit", details)
    else:
        text = "Surveys simulated from the model look like the real ones, and no check warned."
        yield Finding(question, Level.GOOD, "No misfit found", (text,))


def _check_conflicts(summary: RunSummary | ScenarioSummary) -> Iterator[Finding]:
    question = "Does the evidence agree?"
    used = {name: submodel for name, submodel in summary.submodels.items() if submodel.weight}
    if conflicts := {name: submodel for name, submodel in used.items() if submodel.conflict}:
        notes = [
            submodel.conflict_note or f"'{name}' conflicts." for name, submodel in conflicts.items()
        ]
        details = tuple(note[0].upper() + note[1:] for note in notes)
        yield Finding(question, Level.CAUTION, f"Conflict with {', '.join(conflicts)}", details)
    elif used:
        text = f"No conflict was found between {format_names(used)} and the other evidence."
        yield Finding(question, Level.GOOD, "No conflict", (text,))


def _check_scenario(summary: ScenarioSummary) -> Iterator[Finding]:
    if not summary.converged:
        text = "This scenario's own fit did not converge, so it is not mapped."
        yield Finding("Did the sampler converge?", Level.BAD, "Not converged", (text,))
        return
    if summary.extrapolated_share is not None:
        level, answer, text = _judge_extrapolation(summary)
        yield Finding("How much is extrapolated?", level, answer, (text,))
    yield from _check_conflicts(summary)
