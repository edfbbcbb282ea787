"""The counts that are published with the real sample files."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest

from isdm_gis import InputError, import_bbs, import_ebird, import_gbif
from tests.surveys.downloads import dropped

KINGFISHERS = ["Todiramphus chloris", "Halcyon smyrnensis", "Alcedo meninting"]
EVERY_ROW = {"presence_only": True, "default_filters": False}


@pytest.fixture
def ebird(shared):
    return shared / "data" / "ebird_ebd"


def singapore(ebird, year, sampling_year=None):
    return (
        ebird / f"format_{year}" / "zerofill-ex_ebd.txt",
        ebird / f"format_{sampling_year or year}" / "zerofill-ex_sampling.txt",
    )


@pytest.mark.parametrize(
    ("year", "unique", "complete", "detections", "filtered"),
    [
        (2017, 749, 659, [157, 58, 4], 273),
        (2023, 663, 663, [183, 59, 4], 164),
        (2025, 706, 706, [203, 71, 4], 198),
    ],
)
def test_three_generations_of_ebird(ebird, year, unique, complete, detections, filtered):
    layer = import_ebird(*singapore(ebird, year), species=KINGFISHERS, default_filters=False)
    assert len(layer) == complete
    assert len(layer) + dropped(layer).get("incomplete checklist", 0) == unique
    assert layer[KINGFISHERS].sum().tolist() == detections
    assert len(import_ebird(*singapore(ebird, year), species=KINGFISHERS)) == filtered


@pytest.mark.parametrize(("end", "checklists"), [("below", 145), ("at_most", 159)])
def test_start_times(ebird, end, checklists):
    keys = {"default_filters": False, "keep": {"time": {"at_least": 6, end: 10}}}
    assert len(import_ebird(*singapore(ebird, 2025), species=KINGFISHERS, **keys)) == checklists


@pytest.mark.parametrize("years", list(permutations([2017, 2023, 2025], 2)))
def test_mixed_releases_are_refused(ebird, years):
    with pytest.raises(InputError, match="different releases"):
        import_ebird(*singapore(ebird, *years), species=KINGFISHERS)


def test_merging_and_rolling_up(ebird):
    jays = ["Canada Jay", "Blue Jay", "Green Jay"]
    assert len(import_ebird(ebird / "format_2025/ebd-sample.txt", species=jays, **EVERY_ROW)) == 392
    georgia = ebird / "format_2023/observations_woothr_june_us-ga.txt"
    assert len(import_ebird(georgia, species="Wood Thrush", **EVERY_ROW)) == 5338
    species = ["Yellow-rumped Warbler", "Rock Pigeon"]
    layer = import_ebird(ebird / "format_2025/ebd-rollup-ex.txt", species=species, **EVERY_ROW)
    warblers = layer.set_index("checklist_id")["Yellow-rumped Warbler_count"].dropna()
    assert warblers.to_dict() == {"S172058033": 24, "S202723163": 6}
    assert layer["Rock Pigeon"].sum() == 3


def test_the_messy_file(ebird):
    path = ebird / "format_2017/ebd-sample_messy.txt"
    layer = import_ebird(path, species=["Blue Jay", "Steller's Jay"], **EVERY_ROW)
    assert next(iter(dropped(layer))).endswith("line 2, 3, 4, 5")
    # Line 6 lacks only its final tab, so all its values are in their columns.
    assert layer.set_index("checklist_id").loc["S6203812", "distance"] == 3.219


@pytest.mark.parametrize(
    ("weather", "routes", "species_list"),
    [
        ("weather.csv", "release_2020/routes.csv", "release_2020/SpeciesList.txt"),
        ("weather_usgs_header.csv", "release_2025/Routes.csv", "release_2025/SpeciesList.csv"),
    ],
)
def test_nunavut(shared, tmp_path, weather, routes, species_list):
    bbs = shared / "data" / "bbs"
    starts = pd.read_csv(bbs / routes, encoding="latin-1").query("StateNum == 62")
    stops = starts.merge(pd.DataFrame({"Stop": range(1, 51)}), how="cross")
    stops.assign(Latitude=stops["Latitude"] + stops["Stop"] / 140).to_csv(tmp_path / "stops.csv")
    sums = pd.read_csv(bbs / "nunavut/Nunavut.csv")
    codes = [str(code) for code in sums["AOU"].unique()]
    layer = import_bbs(
        bbs / "nunavut/fifty7.csv",
        bbs / routes,
        bbs / "nunavut" / weather,
        species=["Lapland Longspur", *codes],
        species_list=bbs / species_list,
        stops=tmp_path / "stops.csv",
    )
    assert len(layer) == 400
    assert layer[["Lapland Longspur", "Lapland Longspur_count"]].sum().tolist() == [299, 626]
    runs = layer.drop(columns="geometry").groupby(["route", "year"]).sum(numeric_only=True)
    accepted = sums[pd.MultiIndex.from_frame(sums[["Route", "Year"]]).isin(runs.index)]
    for row in accepted.itertuples():
        found = runs.loc[(row.Route, row.Year), [str(row.AOU), f"{row.AOU}_count"]]
        assert found.tolist() == [row.StopTotal, row.SpeciesTotal]
    assert runs[codes].to_numpy().sum() == accepted["StopTotal"].sum()


def test_pennsylvania(shared, tmp_path):
    directory = shared / "data" / "bbs" / "pennsylvania"
    others = directory.parent / "release_2020/routes.csv", directory / "weather_rebuilt.csv"
    ten_stop = directory / "ten_stop_wood_thrush_rebuilt.csv"
    with pytest.raises(InputError, match="sums of ten stops"):
        import_bbs(ten_stop, *others, species="7550")

    # The same rows as 50-stop counts, with a second species so that every run has stop data.
    thrush, runs = pd.read_csv(ten_stop), pd.read_csv(others[1])
    rows = pd.concat([thrush, runs.assign(AOU=1)]).iloc[:, :7]
    rows.assign(**{f"Stop{n}": 1 for n in range(1, 51)}).to_csv(tmp_path / "fifty.csv")
    layer = import_bbs(tmp_path / "fifty.csv", *others, species="7550")
    assert np.bincount(layer["7550"]).tolist() == [85, 3764]
    assert list(dropped(layer, "bbs counts").values()) == [86]

    padded = import_bbs(directory / "fifty_stop_migrants.csv", *others, species="690")
    assert padded["year"].min() >= 1997


def test_gbif(shared):
    path = shared / "data" / "gbif" / "0024601-230530130749713.csv"
    layer = import_gbif(path, species="Hemianax ephippiger")
    assert dropped(layer) == {"no coordinates": 71, "coordinates uncertain by over 1000 m": 2272}
    everything = import_gbif(path, species="Hemianax ephippiger", max_uncertainty="500km")
    assert (len(everything), everything.geometry.nunique()) == (3913, 1276)


@pytest.mark.parametrize(
    ("first", "last"),
    [("01-01", "02-29"), ("01-01", "03-31"), ("01-01", "05-31"), ("03-01", "07-31")],
)
def test_observations_of_fewer_months_are_refused(ebird, tmp_path, first, last):
    observations, sampling = singapore(ebird, 2025)
    rows = pd.read_csv(observations, sep="\t", dtype=str)
    rows = rows[rows["OBSERVATION DATE"].str[5:].between(first, last)]
    rows.to_csv(tmp_path / "ebd.txt", sep="\t", index=False)
    with pytest.raises(InputError, match="no observation is dated"):
        import_ebird(tmp_path / "ebd.txt", sampling, species=KINGFISHERS[0])
    keys = {"species": KINGFISHERS[0], "season": (first, last)}
    pd.testing.assert_frame_equal(
        import_ebird(tmp_path / "ebd.txt", sampling, **keys),
        import_ebird(observations, sampling, **keys),
    )
