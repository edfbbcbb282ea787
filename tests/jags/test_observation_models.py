from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import isdm_gis
from tests.jags.cases import CASES, write_cases

ANSWERS = pd.read_csv(Path(__file__).with_name("answers.csv"))


@pytest.mark.parametrize("case", CASES)
def test_the_posterior_is_the_one_that_jags_finds(case, tmp_path):
    write_cases(tmp_path)
    fit = isdm_gis.run_project(tmp_path / f"{case}.toml", tmp_path / "out", maps=False)["lark"]
    ours = fit.coefficients().set_index(["part", "term"]).sort_index()
    jags = ANSWERS[ANSWERS["case"] == case].set_index(["part", "term"]).sort_index()
    assert list(ours.index) == list(jags.index)
    # Both samplers' Monte Carlo error, in posterior SDs. That of an SD is no larger.
    error = np.sqrt(1 / ours["ess"] + 1 / jags["ess"])
    assert error.max() < 0.05
    assert ((ours["mean"] - jags["mean"]).abs() / jags["sd"] / error).max() < 4
    assert (np.log(ours["sd"] / jags["sd"]).abs() / error).max() < 4
