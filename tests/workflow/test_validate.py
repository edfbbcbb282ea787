import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import isdm_gis
from isdm_gis.assessment.cross_validation import Split
from isdm_gis.fit.build import make_fit
from tests.projects import GRID, PROJECT, isdm, survey_table, write_project
from tests.unreliable import TWO_SOURCES, edit_table, inputs_of, write_two_sources

BLOCKS = '[validation]\nfolds = 4\nblock = "10km"\n'


def split_of(project):
    inputs = inputs_of(project)
    return inputs, Split.draw(inputs, inputs.project.validation)


def test_the_prediction_is_the_chance_of_at_least_one_detection(tmp_path, monkeypatch):
    monkeypatch.setattr("isdm_gis.assessment.predictive.PREDICTION_DRAWS", 10**6)  # all, as below
    text = TWO_SOURCES + 'thin = "1km"\nrole = "false-positive"\n[validation]\n'
    inputs, split = split_of(write_two_sources(tmp_path, text, false_rate=0.1))
    prepared = split.prepare("lark", inputs, 0)
    fitted = make_fit(prepared.training, inputs.project.sampling, 1)
    fit, (atlas, ebird) = fitted.fit, [t for t, _ in split.predict(prepared, fitted, inputs, 0)]

    def held_out(name, predictions):
        table = pd.read_csv(tmp_path / f"{name}.csv").iloc[predictions["line"] - 2]
        assert list(predictions["observed"]) == list(table["lark"] > 0)
        return table, fit.occupancy_draws(table, inputs.rasters.stack).to_numpy()

    _, psi = held_out("atlas", atlas)
    probability = psi * (1 - (1 - expit(fit.draws["source_1"].values)) ** 4)
    assert list(atlas["predicted"]) == pytest.approx(probability.mean(axis=(0, 1)), abs=0.003)

    table, psi = held_out("ebird", ebird)
    own, means = fit.draws["source_2"].values, fit.metadata.sources["ebird"].effort_means
    effort = own[..., :2] @ (table[list(means)] / means).to_numpy().T
    probability = 1 - psi * 0.5**effort - (1 - psi) * (1 - own[..., 2:]) ** effort
    assert list(ebird["predicted"]) == pytest.approx(probability.mean(axis=(0, 1)), abs=0.003)


def test_folds_score_every_record_once_and_a_run_writes_the_same(tmp_path):
    project = write_project(tmp_path, PROJECT + "[validation]\nfolds = 3\n")
    actual = isdm_gis.validate_project(project)
    assert sorted(actual.predictions["line"]) == list(range(2, 602))
    (scores,) = actual.scores.itertuples()
    assert scores.expected == pytest.approx(scores.detected, rel=0.03)
    assert scores.calibration_slope == pytest.approx(1, abs=0.1)
    assert actual.calibration["records"].sum() == 600

    for command in ("validate", "run"):
        assert isdm(command, project, "-o", tmp_path / command).exit_code == 0
        written = pd.read_csv(tmp_path / command / "validation.csv")
        pd.testing.assert_frame_equal(written, actual.scores, check_dtype=False)


def test_a_run_does_not_start_if_it_would_replace_somebody_s_validation_file(tmp_path):
    project = write_project(tmp_path, PROJECT + "[validation]\n")
    (tmp_path / "validation.csv").write_text("mine")
    assert isdm("run", project, "-o", tmp_path).exit_code == 2
    assert not (tmp_path / "lark").exists()


def test_blocks_are_held_out_whole_even_where_cells_are_sites(tmp_path):
    text = PROJECT.replace("trials = 4", "trials = 4\nsite_by_cell = true") + BLOCKS
    inputs, split = split_of(write_project(tmp_path, text, sites=8000))
    training = [split.prepare("lark", inputs, fold).training for fold in split]
    cells = [GRID.find_cells(one.site_points[0]) for one in training]
    times_seen = np.bincount(np.concatenate(cells))
    assert set(times_seen) == {0, 3}
    for some in cells:
        held = (times_seen > 0) & ~np.isin(np.arange(len(times_seen)), some)
        assert held.mean() == pytest.approx(0.25, abs=0.06)
        assert (held[1:] & held[:-1]).sum() / held.sum() > 0.8


def test_a_named_site_stays_together_across_years_without_coordinates(tmp_path):
    text = PROJECT[PROJECT.index("[sources") :].replace("trials = 4", 'trials = 4\nsite = "plot"')
    project = write_project(tmp_path, f'species = ["lark"]\n{text}[validation]\nfolds = 2\n')
    plot, rng = np.arange(600) % 200, np.random.default_rng(0)
    columns = {"plot": plot, "year": 2000 + np.arange(600) // 200, "height": plot}
    edit_table(
        tmp_path / "atlas.csv", lambda t: t[["lark"]].assign(rain=rng.random(600), **columns)
    )
    inputs, split = split_of(project)
    first, second = (split.prepare("lark", inputs, n).training.sources[0].sites for n in split)
    assert len(first) == len(second) == 300
    assert not set(first["height"]) & set(second["height"])


def test_presence_only_cells_are_held_out_whole(tmp_path):
    seen = '[sources.seen]\npath = "seen.csv"\npresence_only = true\ncounts = "lark"\n'
    project = write_project(tmp_path, PROJECT + seen + BLOCKS)
    cells = np.repeat(np.arange(GRID.mask.size), 3)
    survey_table(cells, np.random.default_rng(5), lark=1).to_csv(tmp_path / "seen.csv", index=False)
    inputs, split = split_of(project)
    counts = split.prepare("lark", inputs, 0).training.sources[1].detections
    assert len(counts) == pytest.approx(1500, abs=150)
    assert (counts == 3).mean() > 0.995  # but for a record at a held-out survey's very place


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("folds = 5\nholdout = 0.2", "'folds' or 'holdout'"),
        ('folds = 5\nblock = "500km"', "Use a smaller block"),
        ("holdout = 20", "holdout"),
    ],
)
def test_bad_settings_are_refused(tmp_path, settings, message):
    project = write_project(tmp_path, f"{PROJECT}[validation]\n{settings}")
    result = isdm("validate", project, "-o", tmp_path / "out")
    assert (result.exit_code, message in result.output) == (2, True), result.output
