"""N-mixture fits of real counts, against maximum likelihood estimates from unmarked's pcount."""

import numpy as np
import pandas as pd

import isdm_gis

# Estimates and standard errors, in the order of coefficients.csv.
# Meehan, Michel and Rue, Estimating animal abundance with N-mixture models, example III.
MALLARD = [(-1.786, 0.281), (-0.186, 0.214), (-1.372, 0.293), (-0.685, 0.216), (-0.695, 0.364)]
MALLARD += [(-0.028, 0.285), (0.174, 0.227), (-0.313, 0.147), (-0.005, 0.081)]
# unmarked 1.5.1: pcount(~date + duration ~ elevation + I(elevation^2) + forest, K = 250).
GREAT_TIT = [(2.4392, 0.0473), (-1.2743, 0.0508), (-0.5238, 0.0500), (0.0440, 0.0222)]
GREAT_TIT += [(-0.0946, 0.0660), (-0.4571, 0.0318), (0.3982, 0.0362)]


def assert_matches(fit, published):
    table, (estimates, errors) = fit.coefficients(), np.transpose(published)
    np.testing.assert_array_less(np.abs(table["mean"] - estimates), 0.5 * errors)
    np.testing.assert_allclose(table["sd"], errors, rtol=0.15)
    assert fit.summary()["abundance_scale"] == "absolute"


def test_mallard_matches_the_published_estimates(shared):
    keys = {"site": "site", "counts": "count", "detection": "ivel + date + I(date**2)"}
    model = isdm_gis.Model(
        abundance="length + elev + forest",
        abundance_distribution="negative-binomial",
        standardize=False,
        sources={"mhb": isdm_gis.Source(shared / "data/counts/mallard.csv", **keys)},
    )
    assert_matches(model.fit(), MALLARD)


def test_great_tit_matches_unmarked(shared):
    table = pd.read_csv(shared / "data/counts/swiss_tits.csv").query("year == 2013")
    table = table.dropna(subset=["great_tit", "date", "duration"])
    covariates = table[["elevation", "forest", "date", "duration"]]
    table = table[["site", "great_tit"]].join((covariates - covariates.mean()) / covariates.std())
    source = isdm_gis.Source(table, site="site", counts="great_tit", detection="date + duration")
    formula = "elevation + I(elevation**2) + forest"
    model = isdm_gis.Model(abundance=formula, standardize=False, sources={"mhb": source})
    assert_matches(model.fit(), GREAT_TIT)
