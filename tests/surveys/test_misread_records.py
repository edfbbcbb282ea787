"""Tables that are easy to misread give the right records, or an error that names the cause."""

import tracemalloc
from pathlib import Path

import geopandas
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from isdm_gis import InputError, load_fit
from isdm_gis.cli.surveys import thin
from isdm_gis.modeling import inputs as costs
from isdm_gis.modeling.model import Model
from isdm_gis.surveys.io.tables import count_text_rows
from isdm_gis.workflow.inputs import read_projects
from isdm_gis.workflow.project import ProjectFile
from tests.surveys.downloads import read

LONG = {"species_column": "species", "survey": "file"}
PRESENCES = {"species_column": "species", "presence_only": True}


@pytest.fixture
def read_records(tmp_path):
    def read_text(text, columns=(), **keys):
        path = tmp_path / "t.csv"
        path.write_text(text.replace("|", "\n") + "\n")
        return read({"a": {"path": path, **keys}}, columns=columns)["a"].select_species("bird")

    return read_text


@pytest.fixture
def prepare_model(tmp_path):
    def prepare_text(text, keys, occupancy="1"):
        (tmp_path / "t.csv").write_text(text.replace("|", "\n") + "\n")
        (tmp_path / "p.toml").write_text(
            f'species = ["bird"]\n[model]\noccupancy = "{occupancy}"\n'
            f'[sources.a]\npath = "t.csv"\n{keys}'
        )
        inputs, _ = read_projects(ProjectFile.open(tmp_path / "p.toml").by_species())
        return Model.from_inputs("bird", inputs["bird"])

    return prepare_text


@pytest.mark.parametrize(
    ("column", "present", "absent"),
    [
        ("occurrenceStatus", "PRESENT", "ABSENT"),
        ("status", "confirmed", "not detected"),
        ("presence", "TRUE", "FALSE"),
        ("individualCount", "", "0"),
        ("Count", "2", "0.0"),
    ],
)
def test_stated_absence_is_not_a_detection(read_records, column, present, absent):
    text = f"file,species,lon,lat,{column}|a,bird,1,1,{present}|b,bird,2,2,{absent}"
    assert read_records(text, **LONG).detections.tolist() == [1, 0]
    assert read_records(text, **PRESENCES).points.x.tolist() == [1]
    assert read_records(text, presence_only=True).points.x.tolist() == [1]


def test_absent_status_overrides_a_blank_count(read_records):
    text = "species,lon,lat,n,occurrenceStatus|bird,1,1,,present|bird,2,2,,absent"
    assert read_records(text, counts="n", **PRESENCES).points.x.tolist() == [1]


@pytest.mark.parametrize("code", [-99, -999, 9999, -32768])
@pytest.mark.parametrize(
    "keys",
    [
        {"detections": "seen", "columns": ["v"]},
        {"counts": "v"},
        {"detections": "seen", "trials": "v"},
    ],
)
def test_undeclared_missing_code_is_refused(read_records, code, keys):
    with pytest.raises(InputError, match=rf"line 3: v is '{code}'.*missing = \[{code}\]"):
        read_records(f"seen,v|1,4|0,{code}|0,7", **keys)


def test_missing_code_is_refused_in_a_table_to_predict():
    stored = Path(__file__).parents[1] / "stored" / "version_1"
    fit = load_fit(stored / "experiment" / "lark" / "fit.nc")
    surveyed = pd.DataFrame(fit.metadata.surveyed.quantiles).head(3)
    assert fit.predict_table(surveyed)["occupancy"].notna().all()
    surveyed.iloc[1, 0] = -999
    with pytest.raises(InputError, match=r"row 1 .* is -999"):
        fit.predict_table(surveyed)


def test_missing_code_cannot_pass_a_filter(read_records):
    text, keys = "seen,v|1,4|0,-999|0,7", {"detections": "seen", "keep": {"v": {"below": 60}}}
    with pytest.raises(InputError, match="code for no data"):
        read_records(text, **keys)
    assert len(read_records(text, missing=-999, **keys)) == 2
    assert len(read_records(text, missing=[], **keys)) == 3
    assert len(read_records("seen,v|1,-990|0,-999", ["v"], detections="seen")) == 2


@pytest.mark.parametrize(
    ("column", "first", "second", "key"),
    [
        ("Yr", "1", "2", "year"),
        ("campaign", "2019", "2020", "year"),
        ("winter", "2019/20", "2020/21", "year"),
        ("Season", "spring", "autumn", "year"),
        ("when", "2019-06-01", "2020-06-01", "date"),
    ],
)
def test_undeclared_seasons_are_refused(read_records, column, first, second, key):
    text = f"site,seen,{column}|a,1,{first}|a,0,{first}|a,0,{second}"
    keys = {"detections": "seen", "site": "site"}
    with pytest.raises(InputError, match=f'line 4.*Set {key} = "{column}"'):
        read_records(text, **keys)
    assert read_records(text, **keys, **{key: column}).compute_site_year_codes().tolist() == [
        0,
        0,
        1,
    ]
    assert len(set(read_records(text, **keys, year=False).compute_site_year_codes())) == 1


def test_year_false_pools_a_year_column(read_records):
    text = "site,seen,year|a,1,2019|a,0,2020"
    assert (
        len(
            set(
                read_records(
                    text, detections="seen", site="site", year=False
                ).compute_site_year_codes()
            )
        )
        == 1
    )


@pytest.mark.parametrize("column", ["Confidence", "score", "p_model"])
def test_low_score_is_a_non_detection(read_records, column):
    text = f"file,species,{column}|a,bird,0.9|b,bird,0.2|c,fox,0.2"
    records = read_records(text, **LONG, keep={column: {"at_least": 0.5}})
    assert records.detections.tolist() == [1, 0, 0]


def test_effort_filter_drops_one_row_surveys(read_records):
    text = "file,species,minutes|a,bird,10|b,bird,2|c,fox,10"
    records = read_records(text, **LONG, keep={"minutes": {"at_least": 5}})
    assert records.detections.tolist() == [1, 0]


@pytest.mark.parametrize("keys", [{"date": "t"}, {"date": "t", "start_time": "t"}])
def test_one_instant_gives_one_local_time(read_records, keys):
    rows = [
        "2024-06-10T06:00:00+02:00,10,45",
        "2024-06-10T04:00:00Z,10,45",
        "2024-06-10 00:00:00 -0400,10,45",
        "2024-01-01 02:30:00 UTC,-77,41",
    ]
    text = "|".join(["t,lon,lat,seen", *(f"{row},1" for row in rows)])
    table = read_records(text, ["time", "day"], detections="seen", **keys).covariates
    assert table["time"].tolist() == [6, 6, 6, 21.5]
    assert table["day"].tolist() == [162, 162, 162, 365]
    assert table["year"].tolist() == [2024, 2024, 2024, 2023]


def test_utc_without_coordinates_takes_the_other_offset(read_records):
    text = "t,seen|2024-06-10T06:00:00+02:00,1|2024-06-10T04:00:00Z,0"
    records = read_records(text, ["time"], detections="seen", start_time="t")
    assert records.covariates["time"].tolist() == [6, 6]


def test_utc_midnight_alone_is_a_date(read_records):
    text = "date,lon,lat,seen|2024-06-10T00:00:00Z,-77,41,1"
    assert read_records(text, ["day"], detections="seen").covariates["day"].tolist() == [162]


@pytest.mark.parametrize("suffix", [".csv", ".gpkg"])
def test_thin_preserves_identifiers(tmp_path, suffix):
    source, output = tmp_path / "in.csv", tmp_path / f"out{suffix}"
    source.write_text(
        "site,lon,lat,plot,tag,height\n007,1,1,1.10,1E5,2.50\n7,2,2,1.1,2E3,3.25\n",
    )
    assert CliRunner().invoke(thin, [str(source), "-o", str(output)]).exit_code == 0
    if suffix == ".csv":
        assert output.read_text() == source.read_text()
    else:
        table = geopandas.read_file(output)[["site", "plot", "tag", "height"]]
        assert table.to_numpy().tolist() == [["007", "1.10", "1E5", 2.5], ["7", "1.1", "2E3", 3.25]]


def test_keep_distinguishes_identifiers(read_records):
    records = read_records("plot,seen|1.10,1|1.1,0", detections="seen", keep={"plot": "1.10"})
    assert records.detections.tolist() == [1]


@pytest.mark.parametrize(
    "rows",
    [
        "A,3|B,0|C,2|Total,5",
        "TOTAL:,5|A,3|B,0|C,2",
        "A,3|B,0|C,2|Sum,5|Mean,1.67",
        "A,3|B,0|C,2|,5",
        "A,3|B,0|C,2|North total,5|Grand Total,5",
    ],
)
def test_total_rows_are_dropped(read_records, rows):
    assert read_records(f"site,n|{rows}", counts="n").detections.tolist() == [1, 0, 1]


def test_rows_that_resemble_totals_are_kept(read_records):
    assert len(read_records("site,n|Total Station,1|A,3|B,2|Max Park,6", counts="n")) == 4


def test_conflicting_site_covariate_is_refused(prepare_model):
    text = "plot,seen,forest|P0,1,0|P0,0,0|P1,0,10|P1,1,50"
    with pytest.raises(InputError, match=r"line 5: forest is 50.*line 4.*'P1'"):
        prepare_model(text, 'detections = "seen"\nsite = "plot"', "forest")


def test_obscured_and_imprecise_presences_are_dropped(read_records):
    text = (
        "species,lon,lat,coordinates_obscured,positional_accuracy"
        "|bird,1,1,false,8|bird,2,2,true,8|bird,3,3,false,5000|bird,4,4,false,"
    )
    records = read_records(text, **PRESENCES)
    assert records.points.x.tolist() == [1, 4]
    assert [drop.records for drop in records.ledger.drops] == [1, 1]
    records = read_records(text, **PRESENCES, keep={"positional_accuracy": {}})
    assert records.points.x.tolist() == [1, 3, 4]


def test_wide_table_memory_is_linear_in_visits(read_records):
    detections = np.random.default_rng(1).integers(0, 2, (100, 200))
    names = [f"y{visit}" for visit in range(200)]
    table = pd.DataFrame(np.c_[detections, detections + 3])
    table.columns = [*names, *(f"wind{visit}" for visit in range(200))]
    tracemalloc.start()
    records = read_records(table.to_csv(index=False), ["wind"], detections=names)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert records.detections.tolist() == detections.ravel().tolist()
    assert records.covariates["wind"].tolist() == (detections.ravel() + 3).tolist()
    assert peak_bytes < 20e6


def test_record_limit_is_checked_before_parsing(prepare_model, monkeypatch):
    monkeypatch.setattr(costs, "MAX_RECORDS", 3)
    with pytest.raises(InputError, match="would have 4 records"):
        prepare_model("seen|1|0|1|not,parsed", 'detections = "seen"')
    with pytest.raises(InputError, match="would have 4 records"):
        prepare_model("y1,y2,w1,w2|1,0,1,2|0,bad,3,4", 'detections = ["y1", "y2"]\ndetection = "w"')


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_row_count_ignores_empty_lines(tmp_path, line_end):
    path = tmp_path / "t.csv"
    path.write_bytes(line_end.join(["a", "1", "", "2", ""]).encode())
    assert count_text_rows(path) == 2
