"""The dynamic model of the Swiss crossbill, against unmarked's maximum-likelihood fit."""

import numpy as np
import pandas as pd

from isdm_gis import Model, Source

# Estimates and SEs of unmarked 1.5.1, from benchmarks/dynamic_colext.R.
EXPECTED = {
    ("occupancy", "Intercept"): (-0.3732, 0.3050),
    ("occupancy", "e"): (1.3852, 0.3058),
    ("occupancy", "I(e**2)"): (-1.1947, 0.3009),
    ("occupancy", "f"): (0.4290, 0.2305),
    ("colonization", "Intercept"): (-0.6145, 0.1604),
    ("colonization", "e"): (0.3589, 0.1065),
    ("colonization", "I(e**2)"): (-1.1176, 0.1417),
    ("colonization", "f"): (0.2015, 0.1166),
    ("extinction", "Intercept"): (-1.2877, 0.1736),
    ("extinction", "e"): (-1.3964, 0.1726),
    ("extinction", "f"): (-0.3008, 0.1929),
    ("mhb", "Intercept"): (-0.0985, 0.1977),
    ("mhb", "C(year)[2002]"): (-0.0956, 0.2288),
    ("mhb", "C(year)[2003]"): (0.2892, 0.2265),
    ("mhb", "C(year)[2004]"): (-0.1771, 0.2303),
    ("mhb", "C(year)[2005]"): (0.5627, 0.2404),
    ("mhb", "C(year)[2006]"): (-0.7215, 0.2354),
    ("mhb", "C(year)[2007]"): (0.0786, 0.2292),
    ("mhb", "C(year)[2008]"): (0.2987, 0.2362),
    ("mhb", "C(year)[2009]"): (-0.7596, 0.2268),
    ("mhb", "C(year)[2010]"): (0.4479, 0.2274),
    ("mhb", "C(year)[2011]"): (-0.3240, 0.2296),
    ("mhb", "C(year)[2012]"): (0.3648, 0.2402),
    ("mhb", "d"): (0.2344, 0.0416),
    ("mhb", "I(d**2)"): (0.0866, 0.0385),
    ("mhb", "f"): (0.4674, 0.0667),
}


def test_coefficients_agree_with_colext(shared):
    table = pd.read_csv(shared / "data/swiss_crossbill/crossbill_long.csv").eval(
        "e = (elevation - 1200) / 600 \n f = (forest - 35) / 30 \n d = (date - 54) / 22"
    )
    source = Source(
        table.drop(columns=["x", "y", "date"]),
        site="site",
        detections="detected",
        detection="C(year) + d + I(d**2) + f",
    )
    fit = Model(
        "e + I(e**2) + f",
        {"mhb": source},
        colonization="e + I(e**2) + f",
        extinction="e + f",
        standardize=False,
    ).fit()
    assert fit.converged
    actual = fit.coefficients().set_index(["part", "term"])
    assert set(actual.index) == set(EXPECTED)
    actual = actual.loc[list(EXPECTED)]
    estimate, se = np.array(list(EXPECTED.values())).T
    errors = (actual["mean"] - estimate) / se
    assert errors.abs().max() < 0.3
    np.testing.assert_allclose(actual["sd"], se, rtol=0.2)
