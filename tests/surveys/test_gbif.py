import zipfile

import pandas as pd
import pytest

from isdm_gis import InputError, import_gbif
from tests.surveys.downloads import dropped, occurrence, write_gbif

THRUSH, WARBLER = "Hylocichla mustelina", "Setophaga cerulea"


@pytest.fixture
def download(tmp_path):
    rows = [
        occurrence(1, locality='a 2" gap', individualCount=4),
        occurrence(1),
        occurrence(2, coordinateUncertaintyInMeters="", day=""),
        occurrence(3, coordinateUncertaintyInMeters=1000.5),
        occurrence(4, occurrenceStatus="ABSENT"),
        occurrence(5, basisOfRecord="FOSSIL_SPECIMEN"),
        occurrence(6, decimalLatitude=""),
        occurrence(7, decimalLatitude=0, decimalLongitude=0),
        occurrence(8, species=WARBLER, scientificName="Dendroica cerulea (Wilson, 1810)"),
    ]
    return write_gbif(tmp_path / "0001.csv", rows)


def test_only_located_presences_stay(download):
    layer = import_gbif(download, species=THRUSH)
    assert layer["gbif_id"].tolist() == ["1", "2"]
    assert layer["day"].fillna(-1).tolist() == [153, -1]
    assert layer[f"{THRUSH}_count"].fillna(-1).tolist() == [4, -1]
    assert list(dropped(layer).values()) == [1] * 7
    assert len(import_gbif(download, species=THRUSH, unknown_uncertainty="drop")) == 1
    assert len(import_gbif(download, species=THRUSH, max_uncertainty="2km")) == 3


def test_another_species_is_no_absence(download):
    layer = import_gbif(download, species=[THRUSH, "setophaga cerulea"])
    assert layer["setophaga cerulea"].fillna(-1).tolist() == [-1, -1, 1]
    with pytest.raises(InputError, match=f"Did you mean '{THRUSH}'"):
        import_gbif(download, species="Hylocichla mustellina")


@pytest.mark.parametrize("names", [["0001.csv"], ["verbatim.txt", "occurrence.txt", "meta.xml"]])
def test_archives(download, tmp_path, names):
    with zipfile.ZipFile(tmp_path / "0001.zip", "w") as archive:
        for name in names:
            archive.writestr(name, download.read_bytes() if name[0] in "0o" else "other")
    layer = import_gbif(tmp_path / "0001.zip", species=THRUSH)
    pd.testing.assert_frame_equal(layer, import_gbif(download, species=THRUSH))


def test_an_old_name_never_yields_part_of_the_records(tmp_path):
    rows = [
        occurrence(1, species=WARBLER, verbatimScientificName="Dendroica cerulea (Wilson, 1810)"),
        occurrence(2, species=WARBLER, verbatimScientificName=WARBLER),
        occurrence(3, species="", scientificName="Aves", verbatimScientificName=WARBLER),
        occurrence(4, verbatimScientificName=WARBLER),
    ]
    download = write_gbif(tmp_path / "0001.csv", rows)
    with pytest.raises(InputError, match=f"'Dendroica cerulea' under '?{WARBLER}"):
        import_gbif(download, species="Dendroica cerulea")
    assert import_gbif(download, species=WARBLER)["gbif_id"].tolist() == ["1", "2", "3"]
