import numpy as np
import pandas as pd
import pytest
from pyproj import CRS

from isdm_gis.fit.extrapolation import SurveyExtent
from isdm_gis.geo.points import Points
from isdm_gis.modeling.survey_covariates import average_over_blocks, centre_in_blocks
from isdm_gis.surveys.operations.aggregate import RecordSums
from tests.model.models import fit_predictor

CELLS = pd.DataFrame(np.random.default_rng(1).uniform(3, 900, (20_000, 3)), columns=list("abc"))


def count_matching_sites(sites, stored_values):
    distances = np.abs(sites.to_numpy()[:, None] - stored_values).min(axis=1)
    return (distances < np.ptp(sites) / 8192).sum()


@pytest.mark.parametrize("site_count", [12, 60])
def test_stored_quantiles_do_not_identify_surveyed_cells(site_count):
    sites = CELLS[:site_count]
    stored = SurveyExtent(quantiles={n: np.sort(sites[n]) for n in sites}, blocks=np.zeros((0, 2)))
    fresh = SurveyExtent.from_sites(sites, "abc", np.zeros((0, 2)))
    for surveyed in fresh, stored.coarsen_quantiles(), fresh.joined(stored):
        assert surveyed.similarity(sites).min() >= 0
        for name in sites:
            assert count_matching_sites(sites[name], surveyed.quantiles[name]) <= site_count / 10


def test_spline_knots_are_not_site_values():
    spline = fit_predictor("s(a)", CELLS[:30]).terms[-1]
    knots = spline.knots.ravel() * spline.variables[0].scale + spline.variables[0].centre
    assert count_matching_sites(CELLS["a"][:30], knots) <= 2


def test_block_averages_do_not_depend_on_a_records_position_in_its_block():
    plane = CRS(5070)
    x, y = np.mgrid[-9750:20_000:500.0, -9750:20_000:500.0].reshape(2, -1)

    def compute_layer(east, north):
        record = Points(x=np.array([east]), y=np.array([north]), crs=plane)
        tally = RecordSums(centre_in_blocks(record, plane), {})
        return average_over_blocks(
            lambda points: tally.around(points, 1000),
            Points(x=x, y=y, crs=plane),
            plane,
            log_scale=False,
        )["checklists"]

    layer = compute_layer(4000.0, 6100.0)
    assert np.array_equal(layer, compute_layer(200.0, 9700.0))
    assert layer.max() == pytest.approx(np.pi / 100, rel=0.1)
