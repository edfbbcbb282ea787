import shutil

import numpy as np
import pandas as pd
import pytest
from pyproj import CRS, Geod

import isdm_gis
from isdm_gis.covariates.io import read_stack
from isdm_gis.geo.points import LONGITUDE_LATITUDE
from tests.projects import GRID, PROJECT, isdm
from tests.unreliable import TWO_SOURCES, edit_table, write_two_sources

SEEN = '[sources.seen]\npath = "ebird.csv"\npresence_only = true\ncounts = "lark"\n'


def test_summaries_reach_the_map_with_their_signs_and_a_saved_fit_maps_alike(tmp_path):
    text = TWO_SOURCES.replace("[model]", '[model]\nsummary_radius = "1500m"')
    project = write_two_sources(tmp_path, text + 'role = "covariate"\nthin = "5km"\n')
    isdm_gis.run_project(project, tmp_path / "out")
    fit = isdm_gis.load_fit(tmp_path / "out/lark/fit.nc")
    birds, checklists = np.moveaxis(fit.draws["occupancy"].values[..., 3:], -1, 0)
    assert birds.min() >= 0 >= checklists.max()

    lists = pd.read_csv(tmp_path / "ebird.csv").query("duration < 150")
    cells = np.arange(0, GRID.mask.size, 7)
    centres = GRID.get_cell_centres(cells).to_crs(LONGITUDE_LATITUDE)
    ends = centres.x[:, None], centres.y[:, None], *lists[["longitude", "latitude"]].to_numpy().T
    near = Geod(ellps="WGS84").inv(*np.broadcast_arrays(*ends))[2] <= 1500
    table = pd.DataFrame({"longitude": centres.x, "latitude": centres.y}).assign(
        ebird_birds=near @ lists["lark"], ebird_checklists=near.sum(axis=1)
    )
    expected = fit.occupancy_draws(table).mean(["chain", "draw"]).to_numpy()
    exact = read_stack(tmp_path / "out/observations/lark/occupancy.tif")["occupancy"]
    assert exact.to_numpy().ravel()[cells] == pytest.approx(expected, abs=1e-3)
    shared = read_stack(tmp_path / "out/lark/occupancy.tif")["occupancy"].to_numpy()
    shutil.rmtree(tmp_path / "out/observations")
    assert fit.predict()["occupancy"].to_numpy() == pytest.approx(shared, abs=1e-3, nan_ok=True)
    assert np.nanmean(shared) == pytest.approx(float(exact.mean()), abs=0.02)
    blocks = GRID.get_cell_centres(cells).to_metres(CRS(fit.metadata.projected_crs)) // 10_000
    birds = pd.Series(fit.covariates()["ebird_birds"].to_numpy().ravel()[cells])
    assert birds.groupby(list(blocks.T)).nunique().max() == 1
    no_birds = fit.occupancy_draws(table.assign(ebird_birds=0)).mean(["chain", "draw"])
    assert (expected - no_birds).max() > 0.02


def test_a_split_source_has_two_parts_whose_ledgers_add_up(tmp_path):
    text = TWO_SOURCES + 'split_year = 2020\nhistoric_role = "false-positive"\n'
    usage = isdm_gis.check_project(write_two_sources(tmp_path, text)).set_index("source")
    years = pd.read_csv(tmp_path / "ebird.csv").query("duration < 150")["year"]
    assert list(usage["role"]) == ["likelihood", "likelihood", "false-positive"]
    assert usage.loc["ebird", "used"] == (years == 2020).sum()
    assert usage.loc["ebird (historic)", "used"] == (years == 2010).sum()


def test_an_excluded_source_is_not_used(tmp_path):
    project = write_two_sources(tmp_path, TWO_SOURCES + 'role = "excluded"\n')
    assert list(isdm_gis.check_project(project)["source"]) == ["atlas"]


def test_a_split_refuses_a_record_without_a_year(tmp_path):
    project = write_two_sources(tmp_path, TWO_SOURCES + "split_year = 2015\n")
    edit_table(tmp_path / "ebird.csv", lambda t: t.assign(year=t["year"].where(t.index > 9)))
    result = isdm("check", project)
    assert result.exit_code == 2
    assert "a split needs each record's year" in result.output
    assert "ebird.csv, line" in result.output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TWO_SOURCES + 'role = "false positives"', "false-positive"),
        (TWO_SOURCES + 'historic_role = "excluded"', "needs 'split_year'"),
        (PROJECT.replace("trials = 4", 'trials = 4\nrole = "covariate"'), "nothing sets the level"),
        (PROJECT.replace("trials = 4", 'trials = 4\nrole = "excluded"'), "nothing to fit"),
        (PROJECT.replace("trials = 4", 'trials = 4\nbias = "rain"'), "is for presence-only"),
        (PROJECT.replace("trials = 4", 'role = "excluded"') + SEEN, "nothing sets the level"),
        (PROJECT + SEEN + 'role = "false-positive"', "do not take 'false-positive'"),
        (PROJECT + SEEN + 'bias = "duration"', "needs 'duration' in every cell"),
    ],
    ids=range(8),
)
def test_roles_that_make_no_sense_are_refused(tmp_path, text, message):
    result = isdm("check", write_two_sources(tmp_path, text))
    assert (result.exit_code, message in result.output) == (2, True), result.output
