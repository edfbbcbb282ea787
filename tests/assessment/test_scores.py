import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from scipy.stats import binomtest

from isdm_gis.assessment.comparison import compare_predictions, find_disjoint_variants
from isdm_gis.assessment.scores import (
    BETTER,
    compute_calibration_curve,
    compute_score_row,
    estimates,
)


def records(rng, places=300, repeats=1):
    """Perfectly calibrated predictions. The repeats at a place are copies of one record."""
    chance = expit(rng.normal(-1, 1.3, places))
    table = pd.DataFrame({"observed": rng.random(places) < chance, "predicted": chance})
    return table.loc[table.index.repeat(repeats)].reset_index(names="unit")


def blurred(table, rng, sd):
    noise = rng.normal(0, sd, table["unit"].max() + 1)[table["unit"]]
    return table.assign(predicted=expit(logit(table["predicted"]) + noise))


def test_scores_worked_by_hand():
    table = pd.DataFrame(
        {"observed": [1, 1, 0, 0], "predicted": [0.8, 0.4, 0.4, 0.1], "unit": range(4)}
    )
    found = compute_score_row(table)
    assert found["brier"] == pytest.approx((0.04 + 0.36 + 0.16 + 0.01) / 4)
    assert found["auc"] == 3.5 / 4
    assert found["log_score"] == pytest.approx(np.log(0.8 * 0.4 * 0.6 * 0.9) / 4)
    assert (found["detected"], found["expected"]) == (2, pytest.approx(1.7))


@pytest.mark.parametrize("repeats", [1, 5])
def test_standard_errors_are_the_spread_over_data_sets(repeats):
    rng = np.random.default_rng(1)
    runs = []
    for _ in range(400):
        table = records(rng, repeats=repeats)
        own, other = estimates(table), estimates(blurred(table, rng, 0.7))
        runs.append([*own.values(), *(own[name] - other[name] for name in BETTER)])
    for column in zip(*runs, strict=True):
        spread = np.std([one.value for one in column])
        # The spread of 400 runs is itself known to 3.5%.
        assert np.mean([one.error for one in column]) == pytest.approx(spread, rel=0.12)


def test_calibration_shows_overconfidence():
    table = records(np.random.default_rng(2), 20_000)
    doubled = table.assign(predicted=expit(2 * logit(table["predicted"])))
    assert compute_score_row(table)["calibration_slope"] == pytest.approx(1, abs=0.05)
    assert compute_score_row(doubled)["calibration_slope"] == pytest.approx(0.5, abs=0.025)
    good, bad = compute_calibration_curve(table), compute_calibration_curve(doubled)
    assert list(good["records"]) == [2000] * 10
    assert good["predicted"].between(good["lower"], good["upper"]).sum() >= 8
    assert bad["predicted"].between(bad["lower"], bad["upper"]).sum() <= 2
    wilson = binomtest(round(2000 * good["observed"].iloc[0]), 2000).proportion_ci(method="wilson")
    assert list(good.iloc[0][["lower", "upper"]]) == pytest.approx(list(wilson), rel=1e-4)


def test_what_the_records_cannot_show_is_blank():
    table = records(np.random.default_rng(3))
    never = compute_score_row(table.assign(observed=False))
    assert np.isnan([never["auc"], never["calibration_slope"]]).all()
    assert np.isfinite([never["brier"], never["log_score"]]).all()
    alike = compute_score_row(table.assign(predicted=0.3))
    assert alike["auc"] == 0.5
    assert np.isnan(alike["calibration_slope"])
    assert np.isnan(compute_score_row(table.assign(unit=0))["brier_se"])


def test_a_winner_is_named_only_if_it_beats_every_other():
    rng = np.random.default_rng(4)
    truth = records(rng, 3000)
    poor, awful = blurred(truth, rng, 0.8), blurred(truth, rng, 2)
    table, words = compare_predictions({"R": poor, "A": truth, "B": awful, "C": poor}, "R")
    assert list(table["verdict"]) == ["reference", "better", "worse", "the same fit"]
    assert list(table["winner"]) == [False, True, False, False]
    assert words == "A is clearly the best."

    table, words = compare_predictions({"R": poor, "A": truth, "B": blurred(truth, rng, 0.01)}, "R")
    assert list(table["verdict"]) == ["reference", "better", "better"]
    assert not table["winner"].any()
    assert words.startswith("no clear winner")


@pytest.mark.parametrize("units", [3, 300])
def test_equally_good_variants_are_told_apart_one_time_in_twenty(units):
    rng, told_apart = np.random.default_rng(5), 0
    for _ in range(600):
        truth = records(rng)
        pair = [blurred(truth, rng, 0.5).assign(unit=truth["unit"] % units) for _ in "ab"]
        change = estimates(pair[0])["log_score"] - estimates(pair[1])["log_score"]
        told_apart += abs(change.value) > change.half_width
    assert 15 <= told_apart <= 45


def test_variants_are_scored_on_the_records_that_all_predict():
    truth = records(np.random.default_rng(6))
    table, words = compare_predictions({"R": truth, "A": truth[:100]}, "R")
    assert list(table["records"]) == [100, 100]
    assert "Only 100 of the 300" in words
    assert find_disjoint_variants({"R": truth, "A": truth[:100], "B": truth[100:]}) == ["B"]


def test_copies_of_a_record_add_nothing_to_a_calibration_curve():
    table = records(np.random.default_rng(4), 500).assign(unit=range(500))
    once, copied = (
        compute_calibration_curve(pd.concat([table] * n, ignore_index=True)) for n in (1, 5)
    )
    for column in ("effective_records", "lower", "upper"):
        assert list(copied[column]) == pytest.approx(list(once[column]))
