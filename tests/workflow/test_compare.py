import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread

import isdm_gis
from isdm_gis.assessment.cross_validation import Split
from isdm_gis.assessment.settings import ValidationSettings
from isdm_gis.assessment.variants import list_variants
from isdm_gis.modeling.model import Model
from isdm_gis.workflow.inputs import Reader
from isdm_gis.workflow.project import ProjectFile
from tests.projects import PROJECT, isdm
from tests.unreliable import TWO_SOURCES, edit_table, inputs_of, write_two_sources

PAPER = ["R1", "F1", "F2", "F3", "F4", "F5", "F6", "E1", "E2", "E3", "R2", "O1", "O2", "O3"]
UNNAMED = TWO_SOURCES.replace("sources.ebird", "sources.lists")


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    text = TWO_SOURCES + 'thin = "1km"\n[variants.flat]\nmodel.occupancy = "rain + I(rain**2)"\n'
    result = isdm("compare", write_two_sources(folder, text), "-o", folder / "out")
    assert result.exit_code == 0, result.output
    return folder, result.output


def test_every_variant_is_scored_on_its_reference_s_records(compared):
    folder, printed = compared
    scores = pd.read_csv(folder / "out/comparison.csv").set_index("variant")
    assert sorted(scores.index) == sorted([*PAPER, "flat"])
    assert scores[["brier", "auc", "log_score", "log_score_change_se"]].notna().all(axis=None)
    assert (scores.groupby("reference")[["records", "detected"]].nunique() == 1).all(axis=None)
    assert scores.loc["R1", "records"] == pytest.approx(0.2 * 600, abs=1)
    reference = scores.loc[scores["reference"], "log_score"].to_numpy()
    assert list(scores["log_score_change"]) == pytest.approx(list(scores["log_score"] - reference))
    assert scores.loc["flat", "verdict"] == "worse"
    assert not scores["winner"].any()
    assert "no clear winner" in printed
    for figure in ("scores", "effects"):
        assert imread(folder / f"out/comparison_{figure}.png").std() > 0.05


def test_each_variant_is_the_model_that_the_paper_describes(compared):
    folder, _ = compared
    scores = pd.read_csv(folder / "out/comparison.csv").set_index("variant")
    lists = scores["ebird records"]
    assert lists["F4"] < lists["R1"] < lists["F2"] < lists["F3"] == lists["F6"]
    assert lists["F1"] > lists["R1"] == lists["F5"] == lists["E1"]
    assert lists["E2"] == lists["F2"]
    assert np.isnan(lists["E3"])
    assert lists["O1"] == lists["O2"] == lists["O3"] < lists["R2"]
    assert scores["atlas detection_rate"].between(0.3, 0.6).all()

    table = pd.read_csv(folder / "out/comparison_coefficients.csv")
    terms = table.groupby(["variant", "part"])["term"].agg(list)
    assert terms["R1", "ebird"] == ["duration", "distance"]
    assert terms["F4", "ebird"] == ["duration"]
    assert terms["F5", "ebird"] == terms["F6", "ebird"] == ["Intercept"]
    assert terms["E1", "ebird"] == terms["O1", "ebird (historic)"]
    assert terms["O1", "atlas (historic)"] == ["Intercept", "false positive rate"]
    assert terms["E2", "occupancy"][3:] == ["log1p(ebird_birds)", "log1p(ebird_checklists)"]
    assert terms["O2", "occupancy"][3:] == ["log1p(historic_birds)", "log1p(historic_checklists)"]
    assert set(terms["E2"].index) == set(terms["E3"].index) == {"occupancy", "atlas"}
    assert set(terms["O2"].index) == set(terms["O3"].index) == {"occupancy", "atlas", "ebird"}


@pytest.mark.parametrize("reference", ["R1", "R2"])
def test_held_out_outcomes_change_no_fitted_value(compared, tmp_path, reference):
    folder, _ = compared
    project = write_two_sources(tmp_path, (folder / "project.toml").read_text())
    split = Split.draw(
        inputs_of(project),
        ValidationSettings(),
        lambda one: one.name == "atlas" if reference == "R1" else one.covariates["year"] >= 2015,
    )
    # Every record at a held-out place changes: in both sources and years, and filtered or not.
    held = []
    for name, survey in split.reference.surveys.items():
        table = pd.read_csv(tmp_path / f"{name}.csv").iloc[survey.covariates.index - 2]
        held.append(
            table["longitude"][
                split.folds.find_folds(split._compute_keys(split.reference, name)) == 0
            ]
        )

    def reverse(table):
        at_held = table["longitude"].isin(pd.concat(held))
        assert at_held.sum() > 15
        return table.assign(lark=table["lark"].mask(at_held, 3 * (table["lark"] == 0)))

    for name in ("atlas", "ebird"):
        edit_table(tmp_path / f"{name}.csv", reverse)
    actual = isdm_gis.compare_project(project, tmp_path / "out")

    before, after = (
        pd.read_csv(one / "out/comparison_coefficients.csv").set_index("variant")
        for one in (folder, tmp_path)
    )
    for row in actual.scores.itertuples():
        assert before.loc[row.variant].equals(after.loc[row.variant]) == (
            row.reference == reference
        ), row.variant
    assert (actual.scores.query("reference == @reference and variant != 'flat'")["auc"] < 0.4).all()


def test_all_14_variants_of_the_sample_are_different_models(tmp_path):
    isdm_gis.write_example(tmp_path)
    file, species = ProjectFile.open(tmp_path / "project.toml"), "Ridge Warbler"
    projects = {
        one.name: file.changed(species, one.changes, one.name)
        for one in list_variants(file.project)
        if one.name in PAPER
    }
    reader, models = Reader([(species, one) for one in projects.values()]), {}
    for name, project in projects.items():
        prepared = Model.from_inputs(species, reader.inputs(project))
        models[name] = (
            prepared.usage.to_csv(),
            sum(p.size for p in prepared.training.model.named_parameters.values()),
        )
    assert list(models) == PAPER
    assert models.pop("R2") == models["R1"]
    assert len(set(models.values())) == 13


def test_variants_that_cannot_be_scored_say_why_and_the_others_go_on(tmp_path):
    text = UNNAMED + (
        '[variants."=a"]\nsources.lists.role = "excluded"\n'
        '[variants.b]\nsources.atlas.role = "excluded"\n'
        "[variants.hasty]\nsampling.max_draws = 16\n"
    )
    result = isdm("compare", write_two_sources(tmp_path, text), "-o", tmp_path / "out")
    assert result.exit_code == 3
    scores = pd.read_csv(tmp_path / "out/comparison.csv").set_index("variant")
    assert list(scores.index) == ["project", "'=a", "b", "hasty"]
    assert list(scores["verdict"][2:]) == ["not run", "not converged"]
    assert list(scores["log_score"].notna()) == list(scores["problem"].isna()) == [1, 1, 0, 0]
    assert "Only" in (tmp_path / "out/comparison_conclusions.csv").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PROJECT, 'unreliable = "NAME"'),
        (TWO_SOURCES + '[compare]\nunreliable = "ebrid"', "Did you mean 'ebird'"),
        (TWO_SOURCES + '[variants.F1]\nmodel.occupancy = "rain"', "taken by a built-in"),
        (TWO_SOURCES + '[variants.a]\nmodel.occupancy = "rian"', "Did you mean 'rain'"),
        (TWO_SOURCES + "[variants.a]\nvalidation.folds = 3", "'validation' cannot be set here"),
    ],
    ids=range(5),
)
def test_bad_input_is_refused_before_any_fit(tmp_path, text, message):
    result = isdm("compare", write_two_sources(tmp_path, text), "-o", tmp_path / "out")
    assert (result.exit_code, message in result.output) == (2, True), result.output
    assert not (tmp_path / "out").exists()
