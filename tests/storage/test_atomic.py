import pandas as pd
import pytest

from isdm_gis import InputError
from isdm_gis.storage.atomic import to_directory_name, write_directory_atomically
from isdm_gis.storage.tables import write_csv
from tests.projects import contents


def write(directory, names, fail=False, **options):
    with write_directory_atomically(directory, **{"overwrite": False, **options}) as staging_path:
        for name in names:
            (staging_path / name).write_text(f"{name} {names}")
        if fail:
            raise RuntimeError


def test_failed_write_leaves_the_previous_files(tmp_path):
    write(tmp_path, ["a"])
    before = contents(tmp_path)
    with pytest.raises(RuntimeError):
        write(tmp_path, ["a", "b"], fail=True)
    assert contents(tmp_path) == before


def test_edited_file_is_replaced_only_with_overwrite(tmp_path):
    write(tmp_path, ["a"])
    (tmp_path / "a").write_text("edited")
    with pytest.raises(InputError, match="--overwrite"):
        write(tmp_path, ["a"])
    assert (tmp_path / "a").read_text() == "edited"
    write(tmp_path, ["a"], overwrite=True)
    assert (tmp_path / "a").read_text() == "a ['a']"


def test_file_that_would_not_change_is_not_rewritten(tmp_path):
    write(tmp_path, ["a"])
    before = (tmp_path / "a").stat()
    write(tmp_path, ["a"])
    assert (tmp_path / "a").stat().st_ino == before.st_ino


@pytest.mark.parametrize(
    ("name", "directory"),
    [("Wood Thrush", "wood_thrush"), ("../x", "___x"), ("Mésange", "mésange"), ("CON", "con_")],
)
def test_directory_names(name, directory):
    assert to_directory_name(name) == directory


def test_text_does_not_become_a_spreadsheet_formula(tmp_path):
    write_csv(pd.DataFrame({"=a": ["=1+1", "-3", "@b"], "n": [-1, 2, 3]}), tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text().split() == ["'=a,n", "'=1+1,-1", "-3,2", "'@b,3"]
