import shutil

import h5py
import numpy as np
import pytest

from isdm_gis import InputError, load_fit
from tests.test_stored import VERSION_1

STORED_FIT = VERSION_1 / "results/lark/fit.nc"


def overwrite_draws(path, variable, index, value):
    with h5py.File(path, "r+") as file:
        file["posterior"][variable][index] = value


def test_one_changed_draw_fails_the_checksum(tmp_path):
    load_fit(STORED_FIT).save(path := tmp_path / "fit.nc")
    assert load_fit(path).coefficients().equals(load_fit(STORED_FIT).coefficients())
    overwrite_draws(path, "occupancy", (1, 2, 0), 0.123)
    with pytest.raises(InputError, match="does not match its checksum"):
        load_fit(path)


def test_a_changed_description_fails_the_checksum(tmp_path):
    load_fit(STORED_FIT).save(path := tmp_path / "fit.nc")
    with h5py.File(path, "r+") as file:
        file.attrs["isdm_description"] = file.attrs["isdm_description"].replace("lark", "wren")
    with pytest.raises(InputError, match="does not match its checksum"):
        load_fit(path)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e35, 0])
def test_impossible_draws_are_refused_without_a_checksum(tmp_path, value):
    path = shutil.copy(STORED_FIT, tmp_path)
    overwrite_draws(path, "occupancy", (0, 5), value)
    with pytest.raises(InputError, match="is damaged: the draws of 'occupancy'"):
        load_fit(path)


def test_a_fit_without_a_checksum_is_compared_with_its_directory_register(tmp_path):
    path = shutil.copytree(STORED_FIT.parent, tmp_path / "lark") / "fit.nc"
    overwrite_draws(path, "occupancy", (1, 2, 0), 0.123)
    with pytest.raises(InputError, match="differs from the file that isdm wrote"):
        load_fit(path)


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.99])
def test_a_truncated_fit_is_refused(tmp_path, fraction):
    content = STORED_FIT.read_bytes()
    (path := tmp_path / "fit.nc").write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(InputError, match="damaged"):
        load_fit(path)
