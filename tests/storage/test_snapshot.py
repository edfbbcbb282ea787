import pytest

from isdm_gis import InputError
from isdm_gis.storage.cache import Cache, get_or_compute, use_cache
from isdm_gis.storage.hashing import InputSnapshot


def test_modified_added_and_removed_files_are_found(tmp_path):
    for name in ("roads.shp", "roads.dbf", "roads.prj"):
        (tmp_path / name).write_text("old")
    snapshot = InputSnapshot.capture({"vector": tmp_path / "roads.shp"})
    (tmp_path / "roads.qml").write_text("a style is not an input")
    assert snapshot.find_changed_files() == []
    (tmp_path / "roads.dbf").write_text("newer")
    (tmp_path / "roads.cpg").write_text("UTF-8")
    (tmp_path / "roads.prj").unlink()
    assert [file.suffix for file in snapshot.find_changed_files()] == [".cpg", ".dbf", ".prj"]


def test_value_read_from_newer_bytes_is_not_cached_under_the_older(tmp_path):
    (path := tmp_path / "ebd.txt").write_text("old")

    def save_and_read():
        path.write_text("newer")
        return path.read_text()

    with use_cache(Cache(tmp_path / "cache", tmp_path / "records")):
        with pytest.raises(InputError, match=r"ebd\.txt' changed"):
            get_or_compute("download", path, save_and_read)
        path.write_text("old")
        assert get_or_compute("download", path, path.read_text) == "old"
