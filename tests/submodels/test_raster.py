import numpy as np
import pandas as pd
import pytest
from affine import Affine
from scipy.special import expit

from isdm_gis import run_project
from isdm_gis.fit.build import make_fit
from isdm_gis.geo.grid import Grid
from isdm_gis.inference.settings import SamplingSettings
from isdm_gis.workflow.project import ProjectFile
from tests.metamodels import edited, prepared
from tests.projects import GRID, HEIGHT, PROJECT, isdm, true_occupancy, write_layer, write_project

SUBMODEL = PROJECT + '[submodels.growth]\nprobability = "growth.tif"\n'


def write_growth(folder, values):
    """At whatever cell size makes `values` cover the project's grid."""
    scale = Affine.scale(GRID.shape[1] / values.shape[1], GRID.shape[0] / values.shape[0])
    grid = Grid(GRID.crs, GRID.transform @ scale, np.ones(values.shape, bool))
    write_layer(folder / "growth.tif", values, grid)


def coarsened(values, times):
    return values.reshape(-1, times, values.shape[1] // times, times).mean(axis=(1, 3))


def cut(values, times):
    return np.kron(values, np.ones((times, times)))


@pytest.fixture
def project(tmp_path):
    path = write_project(tmp_path, SUBMODEL, sites=300)
    write_growth(tmp_path, true_occupancy())
    return path


def test_weight_zero_gives_the_naive_posterior(project, tmp_path):
    project.write_text(SUBMODEL.replace("height + rain", "s(height) + rain") + "weight = 0")
    without = edited(project, '[submodels.growth]\nprobability = "growth.tif"\nweight = 0', "")
    fit = run_project(project, tmp_path / "with", maps=False)["lark"]
    naive = run_project(without, tmp_path / "without", maps=False)["lark"]
    np.testing.assert_array_equal(fit.get_draws().coefficients, naive.get_draws().coefficients)
    assert (tmp_path / "with/lark/naive/fit.nc").exists()


def test_a_tiny_weight_comes_close_to_the_naive_posterior(project):
    project.write_text(SUBMODEL + "weight = 1e-5")
    built = prepared(project)
    tiny, naive = (
        make_fit(training, SamplingSettings(ess=2000), 1).draws["occupancy.coefficients"]
        for training in (built.training, built.naive)
    )
    assert (np.abs(tiny.mean(axis=0) - naive.mean(axis=0)) < 0.15 * naive.std(axis=0)).all()
    np.testing.assert_allclose(tiny.std(axis=0), naive.std(axis=0), rtol=0.1)


@pytest.mark.parametrize("times", [1, 2, 5])
def test_cutting_a_raster_finer_changes_nothing(project, tmp_path, times):
    values = coarsened(true_occupancy(), times)
    values[1, 2] = np.nan
    write_growth(tmp_path, values)
    (whole,) = prepared(project).submodels
    assert len(whole.covariates) == values.size - 1
    np.testing.assert_allclose(whole.probability, values[~np.isnan(values)], atol=1e-6)
    heights = coarsened(HEIGHT, times)[~np.isnan(values)]
    np.testing.assert_allclose(whole.covariates["height"], heights, rtol=1e-6)
    for finer in (2, 4):
        write_growth(tmp_path, cut(values, finer))
        (pieces,) = prepared(project).submodels
        np.testing.assert_allclose(pieces.probability, whole.probability, atol=1e-6)
        pd.testing.assert_frame_equal(pieces.covariates, whole.covariates)


def test_a_finer_raster_is_averaged_in_each_cell(project, tmp_path):
    values = np.random.default_rng(0).random((120, 150))
    write_growth(tmp_path, values)
    (built,) = prepared(project).submodels
    np.testing.assert_allclose(built.probability, coarsened(values, 3).ravel(), atol=1e-6)


def test_trials_can_follow_the_survey_sites(project, tmp_path):
    write_growth(tmp_path, coarsened(true_occupancy(), 2))
    project.write_text(SUBMODEL + 'trials = "sites"')
    built = prepared(project)
    cells = GRID.find_cells(built.naive.site_points[0])
    sites = 4 * coarsened(np.bincount(cells, minlength=GRID.mask.size).reshape(GRID.shape), 2)
    assert sites.max() > 1
    np.testing.assert_array_equal(built.submodels[0].trials, sites.ravel().clip(min=1))


@pytest.mark.parametrize("weight", [1, 0.3])
def test_imputation_noise_is_in_the_posterior(project, tmp_path, weight):
    """Against a pool of logistic regressions, each on surveys and cells drawn afresh."""
    atlas = pd.read_csv(tmp_path / "atlas.csv")
    atlas.assign(lark=atlas["lark"].clip(upper=1)).to_csv(tmp_path / "atlas.csv", index=False)
    text = SUBMODEL.replace("trials = 4", 'detection = "perfect"') + f"weight = {weight}"
    project.write_text(text)
    built, rng = prepared(project), np.random.default_rng(5)
    fit = make_fit(built.training, SamplingSettings(ess=3000), 1).fit
    assert fit.metadata.sampling["imputations"] >= 200

    design, (source,) = fit.metadata.predictor, built.naive.sources
    cells, chance = design.build_matrix(built.submodels[0].covariates), true_occupancy().ravel()
    means, variances = [], []
    for _ in range(1000):
        # A weight below 1 is a smaller sample of the cells.
        some = rng.choice(len(cells), int(weight * len(cells)), replace=False)
        x = np.vstack([design.build_matrix(source.sites), cells[some]]).astype(float)
        y = np.r_[source.detections, rng.random(len(some)) < chance[some]]
        beta = np.zeros(3)
        for _ in range(6):
            p = expit(x @ beta)
            information = x.T @ (x * (p * (1 - p))[:, None]) + np.eye(3) / 2.5**2
            beta += np.linalg.solve(information, x.T @ (y - p) - beta / 2.5**2)
        means.append(beta)
        variances.append(np.linalg.inv(information).diagonal())
    within = np.mean(variances, axis=0)
    sd = np.sqrt(within + np.var(means, axis=0))
    assert (sd > 1.2 * np.sqrt(within)).all()
    draws = fit.get_draws().coefficients.T
    np.testing.assert_allclose(draws.std(axis=0), sd, rtol=0.06)
    assert (np.abs(draws.mean(axis=0) - np.mean(means, axis=0)) < 0.15 * sd).all()


@pytest.mark.parametrize(
    ("values", "keys", "told"),
    [
        (100 * true_occupancy(), "", ["growth.tif", "from 0 to 1", "divide the raster by 100"]),
        (np.where(HEIGHT > 800, -1, 0.5), "", ["holds -1", "nodata"]),
        (np.full(GRID.shape, np.nan), "", ["growth.tif", "no value"]),
        (None, "weight = -1", ["submodels.growth.weight", "cannot be negative"]),
        (None, "weight = nan", ["submodels.growth.weight"]),
        (None, 'scenario = "2100"', ["submodels.growth.scenario", "'2100'", "[scenarios]"]),
        (None, "trials = 0", ["trials", '"sites"']),
        (None, "wieght = 1", ["unknown key 'wieght'", "'weight'"]),
        (None, 'species = ["wren"]', ["'wren' is not a species"]),
        (None, "[submodels.other]\nweight = 1", ["submodels.other", "'experiment'"]),
        (None, '[submodels.atlas]\nprobability = "growth.tif"', ["Rename it"]),
        (None, '[metamodel]\nsurface = ["rain", "snow"]', ["metamodel.surface", "'height'"]),
    ],
)
def test_bad_input_is_named(project, tmp_path, values, keys, told):
    if values is not None:
        write_growth(tmp_path, values)
    project.write_text(SUBMODEL + keys)
    result = isdm("run", project, "-o", tmp_path / "out")
    assert result.exit_code == 2
    assert all(words in result.stderr for words in told), result.stderr
    assert not (tmp_path / "out/lark").exists()


def test_a_sub_model_is_not_shared_between_species_unasked(project):
    both = edited(project, '["lark"]', '["lark", "wren"]')
    assert 'species = ["lark"]' in isdm("check", both).stderr
    both.write_text(both.read_text() + 'species = ["lark"]')
    built = ProjectFile.open(both).by_species()
    assert [len(one.get_submodels(name)) for name, one in built.items()] == [1, 0]
