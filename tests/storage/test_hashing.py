from dataclasses import dataclass

import numpy as np
import pytest

from isdm_gis.storage import hashing
from isdm_gis.storage.hashing import compute_cache_key

VRT = '<VRTDataset><SourceFilename relativeToVRT="1">{}</SourceFilename></VRTDataset>'


@dataclass
class Holder:
    value: object


def test_different_values_have_different_cache_keys():
    zeros = np.zeros(4, np.float32)
    values = [None, 1, 1.0, True, "1", [1], [[1]], [1, 2], [[1], 2], {"a": 1}, {"b": 1}, Holder(1)]
    values += [zeros, zeros.reshape(2, 2), zeros.view(np.int32), zeros + np.eye(4)[3], zeros[:0]]
    assert len(set(map(compute_cache_key, values))) == len(values)


def test_what_cannot_be_hashed_is_rejected():
    with pytest.raises(TypeError):
        compute_cache_key(Holder(lambda: 1))


def test_module_level_function_is_hashed_by_name():
    assert compute_cache_key(compute_cache_key) != compute_cache_key(pytest.raises)


@pytest.mark.parametrize(
    ("argument", "changed"),
    [
        ("roads.shp", "roads.dbf"),
        ("roads.shp", "roads.PRJ"),
        ("dem.tif", "dem.tif.aux.xml"),
        ("dem.tif", "dem.tfw"),
        ("units.gpkg", "units.gpkg-wal"),
        ("outer.vrt", "tiles/a.tif"),
        ("tiles", "tiles/new.tif"),
        ("tiles/hdr.adf", "tiles/w001001.adf"),
    ],
)
@pytest.mark.parametrize("bytes_read", [0, 2**20])
def test_every_file_that_is_read_counts(tmp_path, monkeypatch, argument, changed, bytes_read):
    monkeypatch.setattr(hashing, "MAX_HASHED_BYTES", bytes_read)
    (tmp_path / "tiles").mkdir()
    for name in ("roads.shp", "roads.dbf", "dem.tif", "units.gpkg", "tiles/a.tif", "tiles/hdr.adf"):
        (tmp_path / name).write_text("old")
    (tmp_path / "outer.vrt").write_text(VRT.format("inner.vrt"))
    (tmp_path / "inner.vrt").write_text(VRT.format("tiles/a.tif"))
    before = compute_cache_key(tmp_path / argument)
    (tmp_path / "dem.qml").write_text("a style is not an input")
    assert compute_cache_key(tmp_path / argument) == before
    (tmp_path / changed).write_text("newer")
    assert compute_cache_key(tmp_path / argument) != before


def test_source_that_cannot_be_monitored_is_never_taken_as_unchanged(tmp_path):
    (file := tmp_path / "a.vrt").write_text(VRT.format("/vsizip/a.zip/a.tif"))
    assert compute_cache_key(file) != compute_cache_key(file)


def test_software_counts(monkeypatch):
    before = compute_cache_key(1)
    monkeypatch.setattr(hashing, "compute_software_hash", lambda: "newer")
    assert compute_cache_key(1) != before
