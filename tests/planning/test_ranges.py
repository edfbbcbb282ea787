import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely

from isdm_gis import load_fit, plan_species
from isdm_gis.geo.zonal.coverage import Coverage, compute_grid_areas
from tests.projects import GRID, HEIGHT, RAIN

AREA = compute_grid_areas(GRID)


def list_cells(path, band=1):
    with rasterio.open(path) as raster:
        return raster.read(band).ravel()


def psi(planned, species="lark", rain=RAIN):
    table = pd.DataFrame({"height": HEIGHT.ravel(), "rain": rain.ravel()})
    draws = load_fit(planned / species / "fit.nc").occupancy_draws(table)
    return draws.to_numpy().reshape(-1, len(table))


def totals(planned, scenario=""):
    table = pd.read_csv(planned / "planning/species.csv").fillna({"scenario": ""})
    return table.set_index(["species", "scenario"]).loc["lark", scenario]


def test_exceedance_and_range_polygons_follow_the_draws(planned):
    directory = planned / "planning/species/lark"
    chance = list_cells(directory / "exceedance.tif")
    assert chance == pytest.approx((psi(planned) > 0.5).mean(axis=0), abs=2e-3)
    ranges = gpd.read_file(directory / "range.gpkg").set_index("class")
    classes = {"core": (0.95, 2), "likely": (0.5, 0.95), "possible": (0.05, 0.5)}
    for name, (low, high) in classes.items():
        inside = (chance >= np.float32(low)) & (chance < np.float32(high))
        shares = Coverage.from_geometries(
            np.array([ranges.geometry[name]]), GRID
        ).fractions.toarray()[0]
        assert inside.any()
        assert shares == pytest.approx(inside.astype(float))
        assert ranges.area_km2[name] == pytest.approx(AREA @ inside)


def test_the_protected_share_counts_overlapping_reserves_once(planned):
    reserves = gpd.read_file(planned.parent / "reserves.gpkg").to_crs(GRID.crs).union_all()
    held = AREA * Coverage.from_geometries(np.array([reserves]), GRID).fractions.toarray()[0]
    row, draws = totals(planned), psi(planned)
    for name, amount in {"occupied": draws, "range": draws > 0.5}.items():
        fraction = amount @ held / (amount @ AREA)
        actual = [row[f"{name}_protected_share{end}"] for end in ("", "_lower", "_upper")]
        assert actual == pytest.approx(
            [fraction.mean(), *np.quantile(fraction, [0.025, 0.975])], abs=1e-3
        )
    units = gpd.read_file(planned / "planning/units.gpkg")
    expected = shapely.area(shapely.intersection(units.geometry, reserves)) / units.area
    assert units["protected_share"].to_numpy() == pytest.approx(expected, abs=1e-3)


def test_gain_loss_and_stable_range_pair_the_draws(planned):
    now, then = psi(planned) > 0.5, psi(planned, rain=RAIN + 150) > 0.5
    file, row = (
        planned / "planning/species/lark/scenarios/wet/range_change.tif",
        totals(planned, "wet"),
    )
    kinds = {"loss": now & ~then, "gain": ~now & then, "stable": now & then}
    for band, (name, kind) in enumerate(kinds.items(), 2):
        assert list_cells(file, band) == pytest.approx(kind.mean(axis=0), abs=2e-3)
        assert row[f"{name}_km2"] == pytest.approx((kind @ AREA).mean(), abs=0.1)
    assert row["loss_km2"] > 100 > row["gain_km2"]
    assert set(list_cells(file)) == {0, 1, 3}


def test_richness_and_its_sd_are_those_of_summed_independent_draws(planned):
    lark, pipit = psi(planned), psi(planned, "öl_s_pipit")
    richness, sd = (list_cells(planned / f"planning/richness{end}.tif") for end in ("", "_sd"))
    assert richness == pytest.approx(lark.mean(axis=0) + pipit.mean(axis=0), abs=1e-4)
    assert sd == pytest.approx(np.sqrt(lark.var(axis=0) + pipit.var(axis=0)), rel=2e-3)


def test_survey_priority_is_the_expected_fall_in_the_maps_variance(planned):
    draws, detection = psi(planned), 0.6
    plan = plan_species(load_fit(planned / "lark/fit.nc"), survey_detection=detection)
    before = draws.var(axis=0) @ AREA
    for cell in range(0, GRID.mask.size, 170):
        after = 0
        for likelihood in (detection * draws[:, cell], 1 - detection * draws[:, cell]):
            weight = likelihood / likelihood.sum()
            after += likelihood.mean() * (weight @ draws**2 - (weight @ draws) ** 2) @ AREA
        actual = plan.maps["survey_priority"].to_numpy().ravel()[cell]
        assert actual == pytest.approx(100 * (1 - after / before), rel=0.05)


def test_the_default_range_is_as_large_as_the_expected_occupied_area(planned):
    plan = plan_species(load_fit(planned / "lark/fit.nc"))
    assert plan.totals["range_km2"] == pytest.approx(plan.totals["occupied_km2"], rel=0.03)
