"""Random effects and spatial fields, from a project file to the model and its outputs."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import isdm_gis
from isdm_gis.assessment.cross_validation import Split
from isdm_gis.core.errors import InputError
from isdm_gis.fit.build import make_fit
from isdm_gis.modeling.model import Model
from isdm_gis.workflow.inputs import read_projects
from isdm_gis.workflow.project import ProjectFile
from tests.projects import (
    COLUMN,
    GRID,
    PROJECT,
    isdm,
    survey_table,
    true_occupancy,
    write_layer,
    write_project,
)

SITE_COUNT = 150
OBSERVERS = {"1.1": -2.0, "1.10": 2.0, "007": 0.0, "7": 0.5, "12A": -0.5, "9999": 0.0}
SECOND_SOURCE = '[sources.other]\npath = "other.csv"\ndetections = "{species}"\nsite = "plot"\n'
MUSEUM = '[sources.museum]\npath = "museum.csv"\npresence_only = true\n'


def make_surveys():
    """Three visits in each of three years to every site."""
    rng = np.random.default_rng(1)
    cells = rng.choice(GRID.mask.size, SITE_COUNT, replace=False)
    sites = survey_table(cells, rng, plot=np.arange(SITE_COUNT), block=np.arange(SITE_COUNT) % 5)
    sites["psi"] = true_occupancy().ravel()[cells]
    table = sites.merge(pd.DataFrame({"year": [2015, 2016, 2017]}), how="cross")
    table["is_occupied"] = rng.random(len(table)) < table.pop("psi")
    table = table.merge(pd.DataFrame({"visit": [1, 2, 3]}), how="cross")
    table["observer"] = rng.choice(list(OBSERVERS), len(table))
    table["day"] = rng.integers(140, 190, len(table))
    is_detected = rng.random(len(table)) < expit(table["observer"].map(OBSERVERS))
    return table.assign(lark=(table.pop("is_occupied") & is_detected) * 1)


def write_model(directory, occupancy="height", detection="1", extra="", table=None, site="plot"):
    keys = f'detection = "{detection}"\n' + f'site = "{site}"' * bool(site)
    text = PROJECT.replace("trials = 4", keys).replace("height + rain", occupancy) + extra
    zones = 'zone = { raster = "zone.tif", derive = "majority" }\n'
    path = write_project(directory, text.replace("[covariates]\n", "[covariates]\n" + zones))
    write_layer(directory / "zone.tif", COLUMN // 10 * 1.0)
    (make_surveys() if table is None else table).to_csv(directory / "atlas.csv", index=False)
    make_surveys().drop(columns="block").to_csv(directory / "other.csv", index=False)
    rng = np.random.default_rng(2)
    survey_table(rng.choice(GRID.mask.size, 80), rng).to_csv(directory / "museum.csv", index=False)
    return path


def read_inputs(path):
    return read_projects(ProjectFile.open(path).by_species())[0]["lark"]


def build_training(path):
    return Model.from_inputs("lark", read_inputs(path)).training


def count_levels(path):
    parameters = build_training(path).model.named_parameters
    return {name: p.size for name, p in parameters.items() if p.keys is not None}


def test_sites_span_years_and_labels_stay_text(tmp_path):
    table = make_surveys()
    table["block"] = table["block"].astype(str) + np.where(table["visit"] == 1, ".0", "")
    occupancy = "(1 | site) + (1 | year) + (1 | block) + (1 | site:year) + (1 | zone)"
    detection = "(1 + day | observer) + (1 | site)"
    assert count_levels(write_model(tmp_path, occupancy, detection, table=table)) == {
        "occupancy.site": SITE_COUNT,
        "occupancy.year": 3,
        "occupancy.block": 5,
        "occupancy.site:year": 3 * SITE_COUNT,
        "occupancy.zone": 5,
        "atlas.observer": len(OBSERVERS),
        "atlas.day | observer": len(OBSERVERS),
        "atlas.site": SITE_COUNT,
    }


def test_sources_have_separate_site_levels(tmp_path):
    path = write_model(tmp_path, "height + (1 | site)", extra=SECOND_SOURCE + "distinct = true")
    assert count_levels(path) == {"occupancy.site": 2 * SITE_COUNT}


def test_site_group_without_the_site_key(tmp_path):
    table = make_surveys()
    path = write_model(
        tmp_path, "(1 | site)", table=table.rename(columns={"plot": "Site"}), site=""
    )
    assert count_levels(path) == {"occupancy.site": SITE_COUNT}
    path = write_model(tmp_path, "(1 | site)", site="")
    assert count_levels(path) == {"occupancy.site": len(table)}
    path.write_text(path.read_text().replace("[model]", "site_by_cell = true\n[model]"))
    assert count_levels(path) == {"occupancy.site": SITE_COUNT}


def test_blank_group_is_missing(tmp_path):
    table = make_surveys()
    table.loc[:4, "observer"] = " "
    training = build_training(write_model(tmp_path, detection="(1 | observer)", table=table))
    assert training.sources[0].record_count == len(table) - 5


@pytest.mark.parametrize(
    ("occupancy", "extra", "message"),
    [
        ("(1 | observer)", "", r"line \d+: observer is .* same site '0'.* for 'detection'"),
        ("(1 | block)", SECOND_SOURCE, "source 'other'.* no column 'block'"),
        ("(1 | site)", MUSEUM, "random effect of 'site'.* presence-only source 'museum'"),
        ("(1 | rain)", "", "covariates.rain groups a random effect.*majority"),
        ("height", MUSEUM + 'bias = "(1 | observer)"', "museum.* 'observer' in every cell"),
    ],
)
def test_invalid_groups_are_refused(tmp_path, occupancy, extra, message):
    with pytest.raises(InputError, match=message):
        isdm_gis.check_project(write_model(tmp_path, occupancy, extra=extra))


def test_layer_group_beside_presences(tmp_path):
    path = write_model(tmp_path, "(1 | zone)", extra=MUSEUM + 'bias = "(1 | zone)"')
    assert count_levels(path) == {"occupancy.zone": 5, "museum.zone": 5}


@pytest.mark.parametrize(
    ("detection", "extra"), [("s(x, y)", ""), ("1", MUSEUM + 'bias = "s(x, y)"')]
)
def test_field_outside_occupancy_is_in_kilometres(tmp_path, detection, extra):
    training = build_training(write_model(tmp_path, detection=detection, extra=extra))
    assert 45 < np.ptp(training.sources[-1].visits["x"]) < 52


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("effects")
    detection = "(1 | observer) + s(x, y)"
    path = write_model(directory, "height + rain + (1 | site) + (1 | year)", detection)
    result = isdm("run", path, "-o", directory / "out")
    assert result.exit_code == 0, result.output
    return directory / "out" / "lark"


def test_model_with_random_effects_is_mapped(results):
    fit = isdm_gis.load_fit(results / "fit.nc")
    occupancy = fit.predict().occupancy
    assert (results / "occupancy.tif").exists()
    assert np.corrcoef(occupancy.values.ravel(), true_occupancy().ravel())[0, 1] > 0.95
    terms = {*pd.read_csv(results / "coefficients.csv")["term"]}
    assert terms >= {"sd(site)", "sd(year)", "sd(observer)"}


def test_detection_is_predicted_by_observer(results):
    visits = make_surveys().iloc[[0, 0, 0]].assign(observer=["1.1", "1.10", "new"])
    low, high, unseen = isdm_gis.load_fit(results / "fit.nc").predict_detection(visits).itertuples()
    assert low.detection < 0.25 < 0.75 < high.detection
    assert unseen.detection_sd > 2 * max(low.detection_sd, high.detection_sd)


def test_held_out_records_use_known_levels(tmp_path):
    """The variant reads columns that its reference does not."""
    reference = read_inputs(write_model(tmp_path, extra="[validation]"))
    variant = read_inputs(write_model(tmp_path, "height + (1 | site)", "(1 | observer)"))
    split = Split.draw(reference, reference.project.validation)
    prepared = split.prepare("lark", variant, 0)
    fitted = make_fit(prepared.training, variant.project.sampling, 1)
    ((table, _),) = split.predict(prepared, fitted, variant, 0)
    observers = make_surveys()["observer"].to_numpy()[table["line"] - 2]
    means = table["predicted"].groupby(observers).mean()
    assert means["1.10"] > 4 * means["1.1"]
