"""A small project with an atlas and checklists, each from two years."""

import numpy as np
import pandas as pd

from isdm_gis.workflow.inputs import Reader
from isdm_gis.workflow.project import ProjectFile
from tests.projects import GRID, PROJECT, survey_table, true_occupancy, write_project

TWO_SOURCES = (
    PROJECT
    + """
[sources.ebird]
path = "ebird.csv"
counts = "{species}"
effort = ["duration", "distance"]
keep.duration.below = 150
"""
)
ATLAS_PLACES, CHECKLISTS = 500, 900


def write_two_sources(directory, text=TWO_SOURCES, false_rate=0):
    """100 atlas places are surveyed in both years, and 100 checklists are made at atlas places."""
    rng = np.random.default_rng(1)
    project = write_project(directory, text)

    def sample_sites(count):
        cells = rng.choice(GRID.mask.size, count)
        return survey_table(cells, rng, psi=true_occupancy().ravel()[cells])

    atlas = sample_sites(ATLAS_PLACES).iloc[np.arange(600) % ATLAS_PLACES]
    present = rng.random(600) < atlas["psi"]
    atlas = atlas.assign(year=np.repeat([2010, 2020], 300), lark=rng.binomial(4, 0.5 * present))
    ebird = pd.concat([sample_sites(CHECKLISTS - 100), atlas.iloc[::6, :3]], ignore_index=True)
    duration = rng.integers(10, 160, CHECKLISTS)
    distance = (rng.gamma(2, 1, CHECKLISTS) * (rng.random(CHECKLISTS) < 0.5)).round(1)
    miss_probability = np.where(rng.random(CHECKLISTS) < ebird["psi"], 0.5, 1 - false_rate)
    detected = rng.random(CHECKLISTS) > miss_probability ** (duration / 60 + 0.3 * distance)
    ebird = ebird.assign(
        year=rng.choice([2010, 2020], CHECKLISTS),
        duration=duration,
        distance=distance,
        lark=detected * rng.geometric(0.6, CHECKLISTS),
    )
    for name, table in {"atlas": atlas, "ebird": ebird}.items():
        table.drop(columns="psi").to_csv(directory / f"{name}.csv", index=False)
    return project


def inputs_of(path, species="lark"):
    project = ProjectFile.open(path).project
    return Reader([(species, project)]).inputs(project)


def edit_table(path, change):
    change(pd.read_csv(path)).to_csv(path, index=False)
