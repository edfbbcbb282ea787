"""Model and Source on simulated frames and Datasets."""

import geopandas
import jax
import numpy as np
import pandas as pd
import pytest
from numpyro.infer import Predictive
from numpyro.infer.util import initialize_model

import isdm_gis
from isdm_gis import InputError, Model, NotConvergedError, Source
from tests.projects import GRID, HEIGHT, RAIN, true_occupancy, write_project

FORMULA = "height + rain"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return write_project(tmp_path_factory.mktemp("project"))


@pytest.fixture(scope="module")
def frame(project):
    return pd.read_csv(project.with_name("atlas.csv"))


@pytest.fixture(scope="module")
def stack():
    return GRID.to_dataset({"height": HEIGHT, "rain": RAIN})


@pytest.fixture(scope="module")
def sources(frame):
    return {"atlas": Source(frame, detections="lark", trials=4)}


@pytest.fixture(scope="module")
def fit(sources, stack):
    return Model(FORMULA, sources=sources, covariates=stack, species="lark").fit(seed=1)


def get_site_covariates(data, stack, formula=FORMULA):
    source = Source(data, detections="lark", trials=4)
    return Model(formula, {"atlas": source}, stack).naive.visited


def test_a_model_gives_the_fit_of_its_project_file(fit, project, tmp_path):
    expected = isdm_gis.run_project(project, tmp_path, maps=False)["lark"]
    pd.testing.assert_frame_equal(fit.coefficients(), expected.coefficients())


def test_predict_maps_the_dataset_that_was_given(fit, frame, stack, tmp_path):
    maps = fit.predict()
    assert np.abs(maps["occupancy"] - true_occupancy()).mean() < 0.05
    assert fit.predict_table(frame)["occupancy"].notna().all()
    assert fit.predict(stack.assign(height=stack["height"] + 100), baseline=stack).change.min() > 0
    fit.save(tmp_path / "fit.nc")
    loaded = isdm_gis.load_fit(tmp_path / "fit.nc")
    assert loaded.predict(fit.covariates())["occupancy"].equals(maps["occupancy"])


def test_predict_detection(fit, frame):
    detection = fit.predict_detection(frame[:3], source="atlas")
    np.testing.assert_allclose(detection["detection"], 0.5, atol=0.05)


def test_fitting_writes_no_file_and_leaves_its_arguments(frame, stack, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame_copy, stack_copy = frame.copy(), stack.copy(deep=True)
    source = Source(frame_copy, detections="lark", trials=4)
    assert Model(FORMULA, {"atlas": source}, stack_copy).fit().converged
    assert not list(tmp_path.iterdir())
    assert frame_copy.equals(frame)
    assert stack_copy.identical(stack)


def test_every_form_of_input_gives_the_same_sites(project, frame, stack):
    expected = get_site_covariates(frame, stack)
    points = geopandas.points_from_xy(frame["longitude"], frame["latitude"], crs=4326)
    layer = geopandas.GeoDataFrame(frame[["lark"]], geometry=points).to_crs(GRID.crs)
    for data in (layer, project.with_name("atlas.csv"), frame.set_axis([7] * len(frame))):
        pd.testing.assert_frame_equal(get_site_covariates(data, stack), expected)
    for dataset in (stack.transpose("x", "y"), stack.sortby("y"), stack.expand_dims(band=[1])):
        pd.testing.assert_frame_equal(get_site_covariates(frame, dataset), expected)


def test_records_take_their_own_column_before_the_layer(frame, stack):
    heights = get_site_covariates(frame, stack)["height"] + 1
    actual = get_site_covariates(frame.assign(height=heights), stack)["height"]
    np.testing.assert_allclose(actual, heights)
    with pytest.raises(InputError, match="same units"):
        get_site_covariates(frame.assign(height=heights * 3.28), stack)


def test_an_unconverged_fit_says_so_and_does_not_predict(sources, stack, caplog):
    fit = Model(FORMULA, sources, stack).fit(max_draws=16)
    assert "did not converge" in caplog.text
    with pytest.raises(NotConvergedError):
        fit.predict()


def test_numpyro_runs_every_kind_of_term_and_source(project, frame, stack):
    observers = frame.assign(observer=np.arange(len(frame)) % 12)
    sources = {
        "atlas": Source(observers[:400], detections="lark", trials=4, detection="(1 | observer)"),
        "plots": Source(frame[400:500], detections="lark", trials=4, detection="perfect"),
        "museum": Source(frame[500:].query("lark > 0").iloc[:, :2], presence_only=True),
    }
    submodels = {"growth": {"probability": project.with_name("growth.tif")}}
    isdm_gis.save_stack(GRID.to_dataset({"p": true_occupancy()}), project.with_name("growth.tif"))
    model = Model("s(height) + rain + s(x, y)", sources, stack, submodels=submodels).to_numpyro()
    assert np.isfinite(initialize_model(jax.random.key(0), model).param_info.potential_energy)
    simulated = Predictive(model, num_samples=5)(jax.random.key(0))
    for name in sources:
        assert np.ptp(np.asarray(simulated[name]), axis=0).any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: {"formula": 3}, "occupancy = 3"),
        (lambda _: {"formula": "hieght"}, "Did you mean 'height'"),
        (lambda _: {"occupancy": "rain"}, "first argument"),
        (lambda _: {"prior_s": 1}, "Did you mean 'prior_sd'"),
        (lambda _: {"sources": None}, "Name each source"),
        (lambda _: {"sources": {}}, "at least 1"),
        (lambda _: {"sources": {"atlas": pd.DataFrame()}}, "a Source is needed"),
        (lambda _: {"species": ["lark", "wren"]}, "one species"),
        (lambda _: {"covariates": None}, "no column 'height'"),
        (lambda s: {"covariates": s["height"]}, "a Dataset is needed"),
        (lambda s: {"covariates": s.expand_dims(time=[1, 2])}, "Select one time"),
        (lambda s: {"covariates": s.drop_vars("spatial_ref")}, "CRS"),
        (lambda s: {"covariates": s.where(s.x > s.x[0], -9999)}, "means no data"),
    ],
)
def test_invalid_model_arguments(sources, stack, change, message):
    arguments = {"formula": FORMULA, "sources": sources, "covariates": stack}
    with pytest.raises(InputError, match=message):
        Model(**arguments | change(stack))


def test_invalid_source_and_fit_arguments(frame, sources, stack):
    model = Model(FORMULA, sources, stack)
    for call, message in [
        (lambda: Source(frame.to_numpy(), detections="lark"), "not a ndarray"),
        (lambda: Source(frame, detectons="lark"), "Did you mean 'detections'"),
        (lambda: Source("absent.csv", detections="lark"), "does not exist"),
        (lambda: Model("1", {"a": Source(frame, detections="{species}")}), "Give the Model"),
        (lambda: model.fit(ess=10), "ess = 10"),
        (lambda: model.fit(seed=-1), "seed = -1"),
        (lambda: model.fit(draws=100), "unknown key 'draws'"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
