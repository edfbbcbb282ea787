import shutil

import numpy as np
import pandas as pd
import pytest

from isdm_gis import load_fit, read_stack, run_project
from isdm_gis.fit.build import make_fit
from isdm_gis.inference.settings import SamplingSettings
from tests.metamodels import edited, prepared
from tests.projects import PROJECT, isdm, write_project

FORMULA = "s(height, k=6) + rain + s(x, y, k=12)"
FIRST = PROJECT.replace("height + rain", FORMULA) + "[sampling]\ness = 2000\n"
PRIOR = '[submodels.before]\nfit = "first/lark/fit.nc"\n'


def with_source(name, file):
    return FIRST.replace("sources.atlas", f"sources.{name}").replace("atlas.csv", file)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two years of surveys, and a fit of the first."""
    folder = tmp_path_factory.mktemp("years")
    write_project(folder, sites=1400)
    records = pd.read_csv(folder / "atlas.csv").assign(year=np.repeat([2020, 2021], 700))
    records.to_csv(folder / "both.csv", index=False)
    records[:700].to_csv(folder / "atlas.csv", index=False)
    records[700:].to_csv(folder / "next.csv", index=False)
    (folder / "project.toml").write_text(FIRST)
    run_project(folder / "project.toml", folder / "first", maps=False)
    return folder


def project(folder, text):
    (folder / "update.toml").write_text(text)
    return folder / "update.toml"


def test_an_update_agrees_with_one_fit_of_all_the_records(folder):
    updated = run_project(project(folder, with_source("atlas", "next.csv") + PRIOR), folder / "new")
    two = FIRST + '[sources.next]\npath = "next.csv"\ndetections = "{species}"\ntrials = 4\n'
    together = run_project(project(folder, two), folder / "all", maps=False)["lark"].predict()
    first, maps = load_fit(folder / "first/lark/fit.nc"), updated["lark"].predict()
    assert updated["lark"].metadata.predictor.model_dump() == first.metadata.predictor.model_dump()
    apart = np.abs(maps["occupancy"] - together["occupancy"]) / together["occupancy_sd"]
    assert apart.mean() < 0.25
    assert (maps["occupancy_sd"] / together["occupancy_sd"]).mean() == pytest.approx(1, abs=0.1)
    assert (maps["occupancy_sd"] / first.predict()["occupancy_sd"]).mean() < 0.85
    assert not updated["lark"].summary()["submodels"]["before"]["conflict"]
    assert (next(iter(read_stack(folder / "new/lark/sd_change.tif").values())) < 0).mean() > 0.9

    # The update has used both years, so a third fit may take neither.
    again = with_source("renamed", "atlas.csv") + PRIOR.replace("first/", "new/")
    assert "count twice" in isdm("check", project(folder, again)).stderr


def test_a_lower_weight_forgets_more(folder):
    def spread(weight):
        text = with_source("atlas", "next.csv") + PRIOR + f"weight = {weight}"
        fit = make_fit(prepared(project(folder, text)).training, SamplingSettings(), 1).fit
        return fit.response("rain")["occupancy_sd"].mean()

    assert spread(1) < 0.95 * spread(0.2)


@pytest.mark.parametrize("how", ["copied", "shuffled", "extended", "edited"])
def test_records_that_it_has_used_are_refused(folder, how):
    records = pd.read_csv(folder / "atlas.csv")
    name, table = {
        "copied": ("other", records),
        "shuffled": ("other", records.sample(frac=1, random_state=0)),
        "extended": ("other", pd.read_csv(folder / "both.csv").assign(year=2020)),
        "edited": ("atlas", records[1:]),
    }[how]
    table.to_csv(folder / "again.csv", index=False)
    result = isdm("check", project(folder, with_source(name, "again.csv") + PRIOR))
    assert result.exit_code == 2
    assert "already used" in result.stderr
    assert f"'{name}'" in result.stderr


def test_the_new_years_of_a_longer_file_are_taken(folder):
    text = with_source("atlas", "both.csv") + PRIOR
    assert "of 2020" in isdm("check", project(folder, text)).stderr
    newer = edited(project(folder, text), "trials = 4", "trials = 4\nyears = [2021, 2021]")
    assert isdm("check", newer).exit_code == 0


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        (FORMULA, "height + rain", f"must be '{FORMULA}'"),
        ('["lark"]', '["wren"]', "it is a fit of lark"),
        ("first/lark/fit.nc", "atlas.csv", "not a fit that isdm wrote"),
        ('fit.nc"', 'fit.nc"\nweight = 2', "more than once"),
        ('fit.nc"', 'fit.nc"\n' + PRIOR.replace("before", "twice"), "cannot both be the prior"),
    ],
)
def test_a_fit_that_does_not_suit_is_refused(folder, old, new, told):
    update = project(folder, with_source("atlas", "next.csv") + PRIOR)
    result = isdm("check", edited(update, old, new))
    assert result.exit_code == 2
    assert told in result.stderr


def test_a_run_does_not_replace_its_own_prior(folder):
    shutil.copytree(folder / "first", folder / "kept")
    text = with_source("atlas", "next.csv") + PRIOR.replace("first/", "kept/")
    before = (folder / "kept/lark/fit.nc").read_bytes()
    result = isdm("run", project(folder, text), "-o", folder / "kept", "--overwrite")
    assert result.exit_code == 2
    assert "would replace it" in result.stderr
    assert (folder / "kept/lark/fit.nc").read_bytes() == before
