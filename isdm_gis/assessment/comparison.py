"""Variants' scores beside their reference's, on the same held-out records."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import reduce

import numpy as np
import pandas as pd

from isdm_gis.assessment.checks import find_parameter_warnings
from isdm_gis.assessment.cross_validation import HeldOut, Split
from isdm_gis.assessment.scores import (
    Estimate,
    compute_score_row,
    estimate_outcome_log_score,
    estimates,
)
from isdm_gis.assessment.settings import ValidationSettings
from isdm_gis.assessment.variants import (
    EFFORT_REFERENCE,
    HISTORY_REFERENCE,
    Variant,
    find_unreliable_source,
)
from isdm_gis.core.errors import InputError, IsdmError, NotConvergedError
from isdm_gis.core.progress import emit_notice
from isdm_gis.modeling.inputs import Inputs, read_years
from isdm_gis.surveys.table import SurveyTable

DECIDING_SCORE = "log_score"
NOT_CONVERGED = "not converged"
FIRST_COLUMNS = ("species", "variant", "reference", "description", "verdict", "winner", "problem")


def compare_predictions(
    predictions: Mapping[str, pd.DataFrame], reference: str
) -> tuple[pd.DataFrame, str]:
    """One row a variant, on the records that all of them predict, and the conclusion in words."""
    common = reduce(lambda a, b: a.intersection(b), (table.index for table in predictions.values()))
    shared = {name: records.loc[common] for name, records in predictions.items()}
    scores = {name: estimates(records) for name, records in shared.items()}
    rows, deciding_score = [], DECIDING_SCORE
    if all("count_log_score" in records for records in shared.values()):
        deciding_score = "outcome_log_score"
        for name, records in shared.items():
            scores[name][deciding_score] = estimate_outcome_log_score(records)
    for name, own in scores.items():
        row = {"variant": name, "reference": reference, **compute_score_row(shared[name])}
        for score in own:
            difference = own[score] - scores[reference][score]
            row |= {
                f"{score}_change": difference.value,
                f"{score}_change_se": difference.error,
                f"{score}_change_lower": difference.value - difference.half_width,
                f"{score}_change_upper": difference.value + difference.half_width,
            }
        change = own[deciding_score] - scores[reference][deciding_score]
        rows.append(
            row | {"verdict": "reference" if name == reference else _classify_change(change)}
        )

    deciding = {name: own[deciding_score] for name, own in scores.items()}
    best = max(deciding, key=lambda name: deciding[name].value)
    same = [name for name in deciding if deciding[name].value == deciding[best].value]
    tied_names = [
        n
        for n in deciding
        if n not in same and _classify_change(deciding[best] - deciding[n]) != "better"
    ]
    clear = not tied_names and len(same) < len(deciding)
    table = pd.DataFrame(rows).assign(winner=[clear and name in same for name in deciding])
    if clear:
        conclusion = f"{' = '.join(same)} is clearly the best."
    elif tied_names:
        conclusion = f"no clear winner. The data cannot separate {', '.join(same + tied_names)}."
    else:
        conclusion = "there is no other model to compare it with."
    if len(common) < (held_out := len(predictions[reference])):
        conclusion += (
            f" Only {len(common):,} of the {held_out:,} held-out records are scored: some variants "
            "do not predict the others."
        )
    return table, conclusion


def find_disjoint_variants(predictions: Mapping[str, pd.DataFrame]) -> list[str]:
    """The variants that predict none of the records that all those before them do."""
    common, disjoint = next(iter(predictions.values())).index, []
    for name, records in predictions.items():
        if len(shared := common.intersection(records.index)):
            common = shared
        else:
            disjoint.append(name)
    return disjoint


def _classify_change(change: Estimate) -> str:
    if change.value == 0:
        return "the same fit"
    if not abs(change.value) > change.half_width:
        return "no clear difference"
    return "better" if change.value > 0 else "worse"


@dataclass(frozen=True)
class Comparison:
    """Tables with a `species` column. A variant that could not be run has only a `problem`."""

    scores: pd.DataFrame
    records: pd.DataFrame
    coefficients: pd.DataFrame
    conclusions: pd.DataFrame

    @classmethod
    def joined(cls, parts: list[Comparison]) -> Comparison:
        tables = ([getattr(part, column.name) for part in parts] for column in fields(cls))
        scores, *others = (pd.concat(group, ignore_index=True) for group in tables)
        first = [name for name in FIRST_COLUMNS if name in scores]
        return cls(scores[[*first, *scores.columns.drop(first)]], *others)


def draw_reference_split(reference: str, inputs: Inputs) -> Split:
    """The held-out records of the variants that share `reference`."""
    project, year = inputs.project, inputs.project.compare.split_year

    def scored_in(survey: SurveyTable) -> np.ndarray | bool:
        if reference == HISTORY_REFERENCE:
            return read_years(survey) >= year
        return reference != EFFORT_REFERENCE or survey.name != find_unreliable_source(project)

    if reference == HISTORY_REFERENCE:
        current = np.concatenate([read_years(survey) >= year for survey in inputs.surveys.values()])
        if current.all() or not current.any():
            side = "from then on" if current.all() else "earlier"
            raise InputError(f"compare.split_year is {year}, and every record is {side}.")
    return Split.draw(inputs, project.validation or ValidationSettings(), scored_in)


def compare_variants(
    species: str, reference: str, results: dict[str, tuple[Variant, HeldOut | IsdmError]]
) -> Comparison:
    scored = {name: result for name, (_, result) in results.items() if isinstance(result, HeldOut)}
    problems = {
        name: result for name, (_, result) in results.items() if isinstance(result, IsdmError)
    }
    predictions = {name: held_out.predictions for name, held_out in scored.items()}
    for name in find_disjoint_variants(predictions) if scored else []:
        del scored[name], predictions[name]
        problems[name] = InputError("it predicts no held-out source that all the others do.")
    for message in dict.fromkeys(map(str, problems.values())):
        names = [name for name, problem in problems.items() if str(problem) == message]
        emit_notice(f"{species}: {', '.join(names)} could not be scored: {message}")
    scores = pd.DataFrame(
        {
            "species": species,
            "variant": list(results),
            "reference": reference,
            "description": [variant.description for variant, _ in results.values()],
        }
    )
    verdicts = {
        name: NOT_CONVERGED if isinstance(problem, NotConvergedError) else "not run"
        for name, problem in problems.items()
    }
    records, coefficients, conclusion = pd.DataFrame(), pd.DataFrame(), "not run."
    if scored:
        table, conclusion = compare_predictions(predictions, reference)
        scores = scores.merge(table, "left", ["variant", "reference"])
        verdicts |= dict(zip(table["variant"], table["verdict"], strict=True))
        records = _concat_variants(
            species, {name: held_out.usage for name, held_out in scored.items()}
        )
        records["detection_rate"] = records["detected"] / records["used"]
        scores = scores.join(_pivot_usage(records), on="variant")
        coefficients = _concat_variants(
            species, {n: held_out.fit.coefficients() for n, held_out in scored.items()}
        )
    scores["summary_covariates"] = scores["variant"].map(
        {
            name: held_out.predictions["summary_covariates"].min()
            for name, held_out in scored.items()
        }
    )
    scores["verdict"] = scores["variant"].map(verdicts)
    warnings = {
        name: text
        for name, held_out in scored.items()
        if (text := " ".join(find_parameter_warnings(held_out.fit)))
    }
    for name, warning in warnings.items():
        emit_notice(f"{species}, {name}: {warning}")
    texts = warnings | {name: str(problem) for name, problem in problems.items()}
    scores["problem"] = scores["variant"].map(texts)
    conclusions = pd.DataFrame(
        [{"species": species, "reference": reference, "conclusion": conclusion}]
    )
    return Comparison(scores, records, coefficients, conclusions)


def _pivot_usage(records: pd.DataFrame) -> pd.DataFrame:
    """A row a variant, with the number of records and the detection rate of each source."""
    columns = {}
    for source, rows in records.set_index("variant").groupby("source", sort=False):
        columns[f"{source} records"] = rows["used"].astype("Int64")
        columns[f"{source} detection_rate"] = rows["detection_rate"]
    return pd.DataFrame(columns)


def _concat_variants(species: str, by_variant: dict[str, pd.DataFrame]) -> pd.DataFrame:
    tables = {(species, name): table for name, table in by_variant.items()}
    return pd.concat(tables, names=["species", "variant", None]).droplevel(2).reset_index()
