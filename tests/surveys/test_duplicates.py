import pandas as pd
import pytest

from tests.surveys.downloads import (
    SCIENTIFIC,
    THRUSH,
    checklist,
    occurrence,
    read,
    report,
    write_ebird,
    write_gbif,
)


@pytest.fixture
def ebird(tmp_path):
    lists = [checklist(number) for number in range(1, 11)]
    path, sampling = write_ebird(tmp_path, lists, [report(one) for one in lists[::2]])
    return {"format": "ebird", "path": path, "sampling": sampling}


def atlas(directory, **changes):
    """The first four checklists, with coordinates rounded a little, and two counts of its own."""
    numbers = pd.Series([1, 2, 3, 4, 50, 51])
    table = pd.DataFrame({"lon": -77 + numbers / 1000, "lat": 41.00003, "found": numbers % 2})
    table.assign(date="2020-06-01", time="06:30").assign(**changes).to_csv(directory / "atlas.csv")
    return {"path": directory / "atlas.csv", "detections": "found"}


def used(sources):
    surveys = read(sources, [THRUSH])
    return {name: survey.select_species(THRUSH).ledger.used for name, survey in surveys.items()}


def test_atlas_counts_inside_ebird_count_once(ebird, tmp_path):
    surveys = read({"ebird": ebird, "atlas": atlas(tmp_path)}, [THRUSH])
    assert surveys["ebird"].ledger.drops == (("duplicate", "also in the source 'atlas'", 4),)
    assert len(surveys["atlas"]) == 6


@pytest.mark.parametrize(
    "changes", [{"time": "08:00"}, {"date": "2020-06-02"}, {"lat": 41.001}, {"found": [0, 1] * 3}]
)
def test_other_surveys_nearby_stay(ebird, tmp_path, changes):
    assert used({"ebird": ebird, "atlas": atlas(tmp_path, **changes)}) == {"ebird": 10, "atlas": 6}


def test_distinct_keeps_both(ebird, tmp_path):
    assert used({"ebird": ebird, "atlas": atlas(tmp_path) | {"distinct": True}})["ebird"] == 10


def test_ebird_inside_gbif_counts_once(ebird, tmp_path):
    rows = [occurrence(1), occurrence(3), occurrence(3000), occurrence(5, day=2)]
    path = write_gbif(tmp_path / "gbif.csv", rows)
    gbif = {"format": "gbif", "path": path, "names": {THRUSH: SCIENTIFIC[THRUSH]}}
    assert used({"gbif": gbif, "ebird": ebird}) == {"gbif": 2, "ebird": 10}


def test_overlapping_filters_on_one_file(tmp_path):
    source = atlas(tmp_path, wind=range(6))
    calm, windy = ({"keep": {"wind": limit}} for limit in ({"below": 4}, {"above": 1}))
    assert used({"calm": source | calm, "windy": source | windy}) == {"calm": 4, "windy": 2}


@pytest.mark.parametrize("finder", range(3))
def test_a_presence_at_a_hotspot_with_several_checklists_that_day(tmp_path, finder):
    lists = [checklist(number, x=-76.999) for number in (1, 2, 3)]
    path, sampling = write_ebird(tmp_path, lists, [report(lists[finder])])
    download = write_gbif(tmp_path / "gbif.csv", [occurrence(1), occurrence(900)])
    sources = {
        "ebird": {"format": "ebird", "path": path, "sampling": sampling},
        "gbif": {"format": "gbif", "path": download, "names": {THRUSH: SCIENTIFIC[THRUSH]}},
    }
    assert used(sources) == {"ebird": 3, "gbif": 1}
