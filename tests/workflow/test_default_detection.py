"""Downloads get a default detection model unless the project sets one."""

import shutil
from pathlib import Path

import pytest

from isdm_gis import Model, Source, check_project
from isdm_gis.assessment.variants import list_variants
from isdm_gis.model.terms.random_effect import RandomEffect
from isdm_gis.modeling.inputs import MAX_RECORDS
from isdm_gis.workflow.project import ProjectFile
from tests.surveys.downloads import THRUSH, checklist, report, write_ebird

SAMPLE = Path(__file__).parents[2] / "sample_data"
EFFORT = ("duration", "distance")
EFFORT_TERMS = "log1p(duration) + log1p(distance)"
TIMING_TERMS = "s(day, k=5) + s(time, k=5)"
PROJECT = """
species = ["Ridge Warbler"]
model.occupancy = "1"
[sources.ebird]
format = "ebird"
path = "ebird/ebd.txt"
sampling = "ebird/ebd_sampling.txt"
"""


@pytest.fixture
def write_project(tmp_path):
    shutil.copytree(SAMPLE / "ebird", tmp_path / "ebird")

    def write(keys):
        (tmp_path / "project.toml").write_text(PROJECT + keys)
        return tmp_path / "project.toml"

    return write


@pytest.mark.parametrize(
    ("keys", "effort", "detection"),
    [
        ("", (), f"{EFFORT_TERMS} + {TIMING_TERMS}"),
        ('role = "false-positive"', EFFORT, None),
        ('effort = "observers"', ("observers",), None),
        ("effort = []", (), None),
        ('detection = "1"', (), "1"),
        ('[overrides."Ridge Warbler"]\nsources.ebird.detection = "time"', (), "time"),
    ],
)
def test_keys_replace_the_default(write_project, keys, effort, detection):
    project = ProjectFile.open(write_project(keys)).by_species()["Ridge Warbler"]
    observation = project.sources["ebird"].observation
    assert (observation.effort, observation.detection) == (effort, detection)


@pytest.mark.parametrize(
    ("make_changes", "expected"),
    [
        (lambda i: {}, "1"),
        (lambda i: {"time": "", "duration": 5 + i}, "log1p(duration)"),
        (lambda i: {"time": f"{5 + i % 9:02}:00:00" if i % 2 else ""}, "s(time, k=5)"),
        (lambda i: {"date": f"2020-06-0{1 + i % 3}"}, "s(day, k=5)"),
        (lambda i: {"protocol": "Stationary", "distance": "", "duration": i}, "log1p(duration)"),
        (lambda i: {"duration": 5 + i % 2, "distance": 1 + i % 2}, "log1p(duration)"),
        (lambda i: {"duration": i if i % 3 else "", "distance": i % 4}, EFFORT_TERMS),
    ],
    ids=["constant", "no times", "blank times", "3 days", "stationary", "collinear", "no effort"],
)
def test_the_default_keeps_every_checklist(tmp_path, make_changes, expected):
    checklists = [checklist(i, **make_changes(i)) for i in range(1, 41)]
    path, sampling = write_ebird(tmp_path, checklists, [report(row) for row in checklists[::2]])
    source = Source(path, format="ebird", sampling=sampling, default_filters=False)
    model = Model("1", {"ebird": source}, species=THRUSH)
    assert model.usage["used"].item() == len(checklists)
    assert model.training.sources[0].settings.detection == expected


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, f"{TIMING_TERMS} + (1 | country:state:route)"),
        ({"keep": {"route": 1}, "years": [2021, 2021]}, "s(time, k=5)"),
        ({"detection": "1"}, "1"),
    ],
)
def test_bbs_detection_varies_by_route(keys, expected):
    names = {"routes": "routes", "weather": "weather", "species_list": "SpeciesList"}
    paths = {key: SAMPLE / f"bbs/{name}.csv" for key, name in (names | {"stops": "stops"}).items()}
    source = Source(SAMPLE / "bbs/fifty1.csv", format="bbs", **paths, **keys)
    model = Model("1", {"bbs": source}, species="Ridge Warbler")
    assert model.training.sources[0].settings.detection == expected


@pytest.mark.parametrize("keys", ["", "effort = []"])
def test_only_f5_and_f6_have_no_effort_model(write_project, keys):
    file = ProjectFile.open(write_project(keys))
    for variant in list_variants(file.project)[:8]:  # R1 to E1
        source = file.changed("Ridge Warbler", variant.changes, variant.name).sources["ebird"]
        assert source.observation.effort == (() if variant.name in ("F5", "F6") else EFFORT)
        assert source.observation.detection is None


@pytest.mark.parametrize("keys", ["", 'effort = ["duration", "distance"]'])
def test_a_covariate_named_distance_is_not_effort(write_project, keys):
    dem = (SAMPLE / "landscape/dem.tif").as_posix()
    sections = f"""
[grid]
like = "{dem}"
[covariates]
elevation = {{ raster = "{dem}" }}
distance = {{ expression = "-elevation" }}
"""
    # Negative effort, and its logarithm, would be refused.
    assert check_project(write_project(keys + sections))["used"].item() > 100


@pytest.mark.parametrize(("group", "is_stored"), [("observer_id", False), ("route", True)])
def test_a_shared_fit_omits_observer_levels(group, is_stored):
    min_locations = RandomEffect(label=group, groups=(group,)).min_locations
    assert (min_locations <= MAX_RECORDS) == is_stored
