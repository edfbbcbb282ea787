import numpy as np
import pandas as pd

import isdm_gis
from tests.projects import PROJECT, survey_table, write_project


def checked(tmp_path, keys):
    """Two visits a year, for two years, to each of 30 cells."""
    project = write_project(tmp_path, PROJECT.replace("trials = 4", keys))
    cells = np.repeat(np.arange(30) * 61, 4)
    columns = {"plot": cells, "year": np.tile([2020, 2021], 60), "lark": (cells % 2 == 0) * 1}
    survey_table(cells, np.random.default_rng(0), **columns).to_csv(tmp_path / "atlas.csv")
    return isdm_gis.check_project(project).iloc[0]


def test_each_record_is_its_own_site(tmp_path):
    assert checked(tmp_path, "").sites == 120


def test_a_named_site_does_not_span_years(tmp_path):
    assert tuple(checked(tmp_path, 'site = "plot"')[["used", "sites"]]) == (120, 60)


def test_a_cell_as_site_does_not_span_years(tmp_path):
    assert tuple(checked(tmp_path, "site_by_cell = true")[["used", "sites"]]) == (120, 60)


def test_a_lone_x_without_a_grid_is_a_column(tmp_path):
    x = np.linspace(-2, 2, 200)
    found = np.random.default_rng(0).random(200) < 1 / (1 + np.exp(-2 * x))
    pd.DataFrame({"x": x, "found": found}).to_csv(tmp_path / "plots.csv")
    (tmp_path / "p.toml").write_text(
        'species = "fern"\nmodel = { occupancy = "x", standardize = false }\n'
        'sources.plots = { path = "plots.csv", detections = "found", detection = "perfect" }'
    )
    fit = isdm_gis.run_project(tmp_path / "p.toml", tmp_path / "out")["fern"]
    slope = fit.coefficients().iloc[1]
    assert slope.lower < 2 < slope.upper
