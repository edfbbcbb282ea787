"""Every project key, with every kind of source and role, takes effect or is refused."""

import json
from enum import Enum, auto
from functools import cache, partial
from typing import NamedTuple, get_args

import numpy as np
import pandas as pd
import pytest

from isdm_gis import InputError, check_project
from isdm_gis.core.progress import collect_notices
from isdm_gis.covariates.recipes import Recipe
from isdm_gis.model.settings import ModelSettings, ObservationSettings, Role
from isdm_gis.surveys.settings import FORMATS
from isdm_gis.workflow.project import Project
from tests.projects import GRID, HEIGHT, survey_table, write_layer, write_project
from tests.surveys.downloads import checklist, occurrence, report, write_ebird, write_gbif


class Outcome(Enum):
    CHANGES = auto()  # the result or the error of check_project differs from that without the key
    READ = auto()  # the value "absent" is looked up in the input, and reported as not found
    REFUSED = auto()  # an error names the key
    NOTICE = auto()  # a notice names the key, which serves another role or another source
    IGNORED = auto()  # right only for a source that is excluded, and so never read


CHANGES, READ, REFUSED, NOTICE, IGNORED = Outcome

BBS_FILES = {name: f"{name}.csv" for name in ("routes", "weather", "species_list", "stops")}
SOURCES = {
    "wide": {"path": "table.csv", "detections": ["{species}", "second"]},
    "long": {"path": "table.csv", "species_column": "taxon", "survey": "id", "counts": "lark"},
    "trials": {"path": "table.csv", "detections": "{species}", "trials": 3},
    "perfect": {"path": "table.csv", "detections": "{species}", "detection": "perfect"},
    "presences": {"path": "table.csv", "presence_only": True, "species_column": "taxon"},
    "ebird": {"format": "ebird", "path": "ebd.txt", "sampling": "ebd_sampling.txt"},
    "ebird_presences": {"format": "ebird", "path": "ebd.txt", "presence_only": True},
    "bbs": {"format": "bbs", "path": "fifty.csv", **BBS_FILES},
    "gbif": {"format": "gbif", "path": "gbif.csv", "names": {"lark": "Alauda arvensis"}},
}
ALL = frozenset(SOURCES)
SURVEY_TABLES = frozenset({"wide", "long", "trials", "perfect"})
TABLES = SURVEY_TABLES | {"presences"}
PRESENCES = frozenset({"presences", "ebird_presences", "gbif"})
SURVEYS = ALL - PRESENCES
EBIRD = frozenset({"ebird", "ebird_presences"})


class Probe(NamedTuple):
    """`value` has `outcome` for the sources in `kinds`. The others refuse the key."""

    value: object
    outcome: Outcome
    kinds: frozenset | set = ALL
    context: dict = {}  # other keys of the source, with and without the probe  # noqa: RUF012
    likelihood_only: bool = False  # the covariate role gives a notice instead


SOURCE_PROBES = {
    "format": Probe("absent", READ),
    "path": Probe("absent.txt", READ),
    "names": Probe({"lark": "absent"}, READ),
    "keep": Probe({"absent": 1}, READ),
    "season": Probe(["06-01", "06-05"], CHANGES),
    "years": Probe(2020, CHANGES),
    "thin": Probe("20km", CHANGES, likelihood_only=True),
    "site": Probe("absent", READ, SURVEYS),
    "max_missing": Probe(0, CHANGES),
    "distinct": Probe(True, CHANGES),
    "detections": Probe("absent", READ, TABLES, {"counts": None}),
    "counts": Probe("absent", READ, TABLES - {"trials"}, {"detections": None}),
    "trials": Probe("absent", READ, SURVEY_TABLES, {"counts": None, "detections": "lark"}),
    "blank": Probe("zero", CHANGES, SURVEY_TABLES, {"counts": None, "detections": "sparse"}),
    "visits": Probe({"wind": ["absent"]}, READ, SURVEY_TABLES - {"long"}, {"detections": "lark"}),
    "species_column": Probe("absent", READ, {"long", "presences"}),
    "survey": Probe("absent", READ, {"long"}),
    "x": Probe("absent", READ, TABLES),
    "y": Probe("absent", READ, TABLES),
    "crs": Probe("absent", READ, TABLES),
    "year": Probe("absent", READ, TABLES),
    "date": Probe("absent", READ, TABLES),
    "date_format": Probe("%d/%m/%Y", CHANGES, TABLES),
    "start_time": Probe("absent", READ, TABLES),
    "layer": Probe("absent", READ, TABLES),
    "decimal": Probe(",", CHANGES, TABLES),
    "missing": Probe([7], CHANGES, TABLES, {"keep": {"id": {"above": 0}}}),
    "presence_only": Probe(
        True, CHANGES, TABLES | EBIRD, {"presence_only": None, "sampling": None}
    ),
    "sampling": Probe("fifty.csv", CHANGES, {"ebird"}),
    "region": Probe("absent", READ, EBIRD),
    "default_filters": Probe(False, CHANGES, EBIRD),
    "same_download": Probe(True, CHANGES, {"ebird"}, {"path": "orphan.txt"}),
    "routes": Probe("absent.txt", READ, {"bbs"}),
    "weather": Probe("absent.txt", READ, {"bbs"}),
    "species_list": Probe("absent.txt", READ, {"bbs"}),
    "stops": Probe("absent.txt", READ, {"bbs"}),
    "route_lines": Probe("absent.txt", READ, {"bbs"}),
    "stops_crs": Probe("absent", READ, {"bbs"}),
    "max_uncertainty": Probe("50m", CHANGES, {"gbif"}),
    "unknown_uncertainty": Probe("drop", CHANGES, {"gbif"}),
    "detection": Probe("absent", READ, SURVEYS, likelihood_only=True),
    "effort": Probe("absent", READ, SURVEYS - {"perfect"}, likelihood_only=True),
    "likelihood": Probe("absent", READ, likelihood_only=True),
    "bias": Probe("absent", READ, PRESENCES, likelihood_only=True),
    "site_by_cell": Probe(True, CHANGES, SURVEYS, likelihood_only=True),
    "support": Probe("5km", CHANGES, SURVEYS, likelihood_only=True),
    "split_year": Probe(2020, CHANGES),
    "historic_role": Probe("excluded", CHANGES, context={"split_year": 2020}),
}
# These act on the layers or on the assembled model, in the same way for every kind of source.
SOURCE_INDEPENDENT_KEYS = {
    Project: {
        *("species", "seed", "grid", "covariates", "scenarios", "sources", "submodels", "model"),
        *("metamodel", "sampling", "validation", "planning", "compare", "overrides", "variants"),
    },
    ModelSettings: {
        *("abundance", "abundance_distribution", "site_area"),
        *("occupancy", "standardize", "prior_sd", "smoothing_prior"),
        *("random_effect_prior", "summary_form", "summary_radius"),
        *("colonization", "extinction", "community"),
    },
    Recipe: {
        *("raster", "lines", "distance", "expression", "layer", "keep", "fill", "derive", "band"),
        *("elevation_unit", "classes", "radius", "variable", "time", "combine", "crs", "nodata"),
    },
}
RECIPE_PROBES = {"column": "own", "sample": "point"}
# A source is read in the same way in every role, so `years` stands for the reader's keys there.
ROLE_DEPENDENT_KEYS = ["years", "thin", "site", *({*ObservationSettings.model_fields} - {"role"})]
# The smallest projects that serve, since layers take most of a check's time.
NO_GRID = 'species = "lark"\nmodel.occupancy = "1"\n'
NO_LAYERS = NO_GRID + 'grid.like = "rain.tif"\n'
ONE_LAYER = NO_LAYERS.replace('"1"', '"height"') + 'covariates.height.raster = "height.tif"\n'
GRID_KEYS, LAYER_KEYS = ("site_by_cell", "decimal"), ("max_missing", "support")
ATLAS = {"path": "atlas.csv", "detections": "lark", "trials": 4}


def format_toml(value):
    if isinstance(value, dict):
        pairs = (f"{key} = {format_toml(item)}" for key, item in value.items() if item is not None)
        return "{" + ", ".join(pairs) + "}"
    return json.dumps(value)


def write_sources(directory):
    """100 records in each format, two in a cell. Some lack a value or fail a default filter."""
    rng, index = np.random.default_rng(3), np.arange(100)
    cells, height = rng.choice(GRID.mask.size, 50, replace=False), HEIGHT.copy()
    height.flat[cells[0]] = np.nan
    write_layer(directory / "height.tif", height)
    table = survey_table(
        cells.repeat(2),
        rng,
        id=index + 1,
        date=[f"{2019 + n // 50}-06-{1 + n // 2 % 9:02}" for n in index],
        lark=(index % 3 == 0).astype(int),
        second=(index % 6 < 2).astype(int),
        sparse=np.where(index % 3 == 0, 1, np.nan),
        taxon="lark",
        own=rng.normal(580, 100, 100),
    )
    table.loc[3, ["longitude", "latitude"]] = np.nan
    table.to_csv(directory / "table.csv", index=False)
    rows = list(table.astype(object).fillna("").itertuples())

    checklists = [
        checklist(
            row.id, x=row.longitude, y=row.latitude, date=row.date, duration=20 + 3 * row.Index
        )
        for row in rows
    ]
    reports = [report(entry, "lark") for entry in checklists[::3]]
    write_ebird(directory, checklists, reports)
    write_ebird(directory, [], [*reports, report(checklist(500), "lark")], "orphan")
    occurrences = [
        occurrence(
            row.id,
            species="Alauda arvensis",
            decimalLongitude=row.longitude,
            decimalLatitude=row.latitude,
            coordinateUncertaintyInMeters=["", 10, 100][row.id % 3],
            year=row.date[:4],
            day=row.date[-1],
        )
        for row in rows
    ]
    write_gbif(directory / "gbif.csv", occurrences)

    routes = pd.DataFrame({"CountryNum": 840, "StateNum": 72, "Route": [1, 2]})
    runs = routes.assign(RPID=101, Year=[2019, 2020])
    counts = {f"Stop{n + 1}": table["lark"][n::50].to_numpy() for n in range(50)}
    points = table[["longitude", "latitude"]]
    files = {
        "routes": routes.join(points[::50].reset_index(drop=True)),
        "weather": runs.assign(Month=6, Day=[2, 9], StartTime=500, EndTime=900, RunType=1),
        "fifty": runs.assign(AOU=4740, **counts),
        "stops": points.assign(CountryNum=840, StateNum=72, Route=index // 50 + 1).assign(
            Stop=index % 50 + 1
        ),
        "species_list": pd.DataFrame(
            {"AOU": [4740], "English_Common_Name": "lark", "Genus": "A", "Species": "b"}
        ),
    }
    for name, content in files.items():
        content.to_csv(directory / f"{name}.csv", index=False)


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    """Check a project with `sources`. Returns (result, error message, notices)."""
    directory = tmp_path_factory.mktemp("keys")
    path = write_project(directory, sites=100)
    pd.read_csv(directory / "atlas.csv").eval("own = 580 + lark").to_csv(directory / "atlas.csv")
    write_sources(directory)

    @cache
    def check_text(text):
        path.write_text(text)
        with collect_notices() as notices:
            try:
                table = check_project(path)
            except InputError as error:
                return None, str(error).replace(str(directory), ""), "\n".join(notices)
        return (table.to_csv(), table.attrs), "", "\n".join(notices)

    def check_sources(sources, project):
        lines = [f"{name} = {format_toml(keys)}" for name, keys in sources.items()]
        return check_text("\n".join([project, "[sources]", *lines]))

    return check_sources


def classify(key, actual, check_baseline):
    result, error, notices = actual
    if "absent" in (error + notices).casefold():
        return READ
    if f"'{key}'" in error:
        return REFUSED
    if f"'{key}'" in notices:
        return NOTICE
    return IGNORED if (result, error) == check_baseline()[:2] else CHANGES


def get_expected_outcome(key, kind, role):
    probe = SOURCE_PROBES[key]
    if kind not in probe.kinds:
        return REFUSED
    if role == "excluded":
        return IGNORED
    return NOTICE if role == "covariate" and probe.likelihood_only else probe.outcome


def test_every_key_has_an_entry():
    source_settings = [*FORMATS.values(), ObservationSettings]
    source_keys = {key for settings in source_settings for key in settings.model_fields}
    assert source_keys == {*SOURCE_PROBES, "role"}
    for settings, keys in SOURCE_INDEPENDENT_KEYS.items():
        assert {*settings.model_fields} == keys | {*(RECIPE_PROBES if settings is Recipe else ())}
    assert {source.get("format", "table") for source in SOURCES.values()} == {*FORMATS}


@pytest.mark.parametrize("role", get_args(Role))
@pytest.mark.parametrize("kind", SOURCES)
def test_source_keys_take_effect_or_are_refused(check, kind, role):
    def check_source(keys, key=None):
        is_counted_in_cells = kind in PRESENCES and role == "likelihood"
        project = NO_LAYERS if is_counted_in_cells or key in GRID_KEYS else NO_GRID
        sources = {"probed": keys}
        if kind in PRESENCES or role in ("covariate", "excluded"):
            sources["atlas"] = ATLAS  # to set the level of occupancy
        if key == "distinct":
            sources = {"twin": SOURCES[kind], **sources}
        return check(sources, ONE_LAYER if key in LAYER_KEYS else project)

    source = {**SOURCES[kind], "role": role}
    result, error, _ = check_source(source)
    if role == "false-positive" and kind in {"perfect", *PRESENCES}:
        assert "false" in error
        return
    assert (f"probed,{role}" in result[0]) == (role != "excluded")

    actual, expected = {}, {}
    for key in SOURCE_PROBES if role == "likelihood" else ROLE_DEPENDENT_KEYS:
        probe = SOURCE_PROBES[key]
        keys = source | probe.context if kind in probe.kinds else source
        probed = check_source(keys | {key: probe.value}, key)
        actual[key] = classify(key, probed, partial(check_source, keys, key))
        expected[key] = get_expected_outcome(key, kind, role)
    assert actual == expected


@pytest.mark.parametrize("key", RECIPE_PROBES)
@pytest.mark.parametrize("kind", SOURCES)
def test_recipe_keys_for_records_take_effect_or_are_refused(check, kind, key):
    sources = {"probed": SOURCES[kind], "atlas": ATLAS}
    probed = check(sources, f"{ONE_LAYER}covariates.height.{key} = '{RECIPE_PROBES[key]}'")
    if key == "column" and kind in SURVEYS - TABLES:
        assert "no column 'own'" in probed[1]
        return
    expected = CHANGES if kind in SURVEYS else NOTICE
    if (kind, key) == ("presences", "column"):  # the source has the column
        expected = REFUSED
    assert classify(key, probed, partial(check, sources, ONE_LAYER)) == expected


@pytest.mark.parametrize("key", RECIPE_PROBES)
def test_recipe_keys_that_only_a_bias_formula_reads_are_refused(check, key):
    sources = {"probed": SOURCES["gbif"] | {"bias": "rain"}, "atlas": ATLAS}
    recipe = format_toml({"raster": "rain.tif", key: RECIPE_PROBES[key]})
    assert (
        f"covariates.rain has '{key}'"
        in check(sources, f"{ONE_LAYER}covariates.rain = {recipe}")[1]
    )
