import json

import arviz
import numpy as np
import pandas as pd
import pytest
from scipy.stats import binom

import isdm_gis
from tests.projects import (
    COLUMN,
    GRID,
    PROJECT,
    ROW,
    survey_table,
    true_occupancy,
    write_project,
)

FALSE_POSITIVES = PROJECT.replace("trials = 4", 'trials = 4\nrole = "false-positive"')
SIGHTINGS = '[sources.seen]\npath = "seen.csv"\npresence_only = true\ncounts = "lark"\n'


def checks_of(folder, text=PROJECT, occupancy=None, hit=0.5, false_hit=0, trials=4):
    """An atlas at the same 500 places whatever else changes, with 100 of them surveyed twice."""
    rng = np.random.default_rng(0)
    project = write_project(folder, text.replace("trials = 4", f"trials = {trials}"))
    cells = rng.choice(GRID.mask.size, 500, replace=False)
    atlas = survey_table(cells, rng, cell=cells).iloc[np.arange(600) % 500]
    chance = (true_occupancy() if occupancy is None else occupancy).ravel()[atlas["cell"]]
    found = rng.binomial(trials, np.where(rng.random(600) < chance, hit, false_hit))
    atlas.assign(lark=found).to_csv(folder / "atlas.csv", index=False)
    isdm_gis.run_project(project, folder / "out", maps=False)
    summary = json.loads((folder / "out/lark/summary.json").read_text(encoding="utf-8"))
    assert all(any(one in n for n in summary["notices"]) for one in summary["checks"]["warnings"])
    return summary["checks"]


def test_the_true_model_passes_and_its_loo_by_place_is_that_of_arviz(tmp_path):
    checks = checks_of(tmp_path)
    assert checks["warnings"] == []
    assert checks["level_identified"]
    assert all(0.01 < row["p"] < 0.99 for row in checks["posterior_predictive"])

    fit = isdm_gis.load_fit(tmp_path / "out/lark/fit.nc")
    atlas = pd.read_csv(tmp_path / "atlas.csv")
    psi, found = fit.occupancy_draws(atlas).to_numpy(), atlas["lark"].to_numpy()
    hit = 1 / (1 + np.exp(-fit.draws["source_1"].values))
    by_record = np.log(psi * binom.pmf(found, 4, hit) + (1 - psi) * (found == 0))
    by_place = by_record[..., :500] + np.pad(by_record[..., 500:], [(0, 0), (0, 0), (0, 400)])
    theirs = arviz.loo(arviz.from_dict({"log_likelihood": {"y": by_place}}), reff=1)
    assert checks["loo"]["places"] == 500
    assert checks["loo"]["elpd"] == pytest.approx(theirs.elpd, abs=0.15)
    assert checks["loo"]["elpd_se"] == pytest.approx(theirs.se, rel=0.01)
    assert checks["loo"]["effective_parameters"] == pytest.approx(theirs.p, abs=0.15)
    assert checks["posterior_predictive"][0]["observed"] == (found > 0).sum()


def test_false_positives_show_as_misfit_until_they_are_modelled(tmp_path):
    warnings = checks_of(tmp_path / "a", hit=0.75, false_hit=0.08)["warnings"]
    assert any("sites with just one detection" in one for one in warnings)
    assert checks_of(tmp_path / "b", FALSE_POSITIVES, hit=0.75, false_hit=0.08)["warnings"] == []


def test_a_false_positive_rate_beyond_its_bound_is_reported(tmp_path):
    warnings = checks_of(tmp_path, FALSE_POSITIVES, hit=0.9, false_hit=0.33)["warnings"]
    assert any("piles up at its bound" in one for one in warnings)


def test_a_pattern_that_the_model_lacks_shows_in_the_residuals(tmp_path):
    patches = np.where((ROW // 7 + COLUMN // 7) % 2, 0.75, 0.25)
    (warning,) = checks_of(tmp_path, occupancy=patches)["warnings"]
    assert "nearby places have like residuals" in warning


def test_single_visits_do_not_identify_the_level(tmp_path):
    assert not checks_of(tmp_path, trials=1)["level_identified"]


@pytest.mark.parametrize("records_a_find", [1, 4])
def test_presences_that_come_in_clumps_are_reported(tmp_path, records_a_find):
    rng = np.random.default_rng(1)
    finds = rng.poisson(-0.3 * np.log1p(-true_occupancy().ravel()))
    cells = np.repeat(np.arange(GRID.mask.size), finds * records_a_find)
    survey_table(cells, rng, lark=1).to_csv(tmp_path / "seen.csv", index=False)
    checks = checks_of(tmp_path, PROJECT + SIGHTINGS)
    assert checks["posterior_predictive"][-1]["observed"] == np.count_nonzero(finds)
    assert ["cells with a record" in one for one in checks["warnings"]] == [True] * (
        records_a_find > 1
    )


def test_surveys_that_stop_at_the_first_detection_give_no_warning(tmp_path):
    rng = np.random.default_rng(0)
    project = write_project(tmp_path, PROJECT.replace("trials = 4", 'site = "plot"'))
    cells = rng.choice(GRID.mask.size, 300, replace=False)
    is_occupied = rng.random(300) < true_occupancy().ravel()[cells]
    atlas = survey_table(cells, rng, plot=cells).iloc[np.arange(300).repeat(3)]
    histories = rng.binomial(1, 0.6 * is_occupied[:, None], (300, 3))
    is_made = (histories.cumsum(axis=1) == histories).ravel()
    atlas.assign(lark=histories.ravel())[is_made].to_csv(tmp_path / "atlas.csv", index=False)
    isdm_gis.run_project(project, tmp_path / "out", maps=False)
    checks = json.loads((tmp_path / "out/lark/summary.json").read_text(encoding="utf-8"))["checks"]
    assert checks["posterior_predictive"][1]["statistic"] == "sites detected at the first visit"
    assert checks["warnings"] == []
