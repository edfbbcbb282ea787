import re

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely

from isdm_gis import write_plan
from isdm_gis.planning.exports import make_ascii_names


def marxan(directory, name):
    return pd.read_csv(directory / "marxan/input" / f"{name}.dat")


def summaries(directory, column, scenario=""):
    table = pd.read_csv(directory / "units.csv").fillna({"scenario": ""})
    return table[table["scenario"] == scenario].set_index(["species", "unit"])[column]


def test_marxan_tables_follow_its_format(planned):
    directory = planned / "planning"
    units, species, amounts = (marxan(directory, name) for name in ("pu", "spec", "puvspr"))
    assert list(units) == ["id", "cost", "status"]
    assert list(species) == ["id", "prop", "spf", "name"]
    assert list(amounts) == ["species", "pu", "amount"]  # which Marxan reads by position
    assert {item.dtype.kind for item in (units.id, species.id, amounts.pu, amounts.species)} == {
        "i"
    }
    assert units.id.is_unique
    assert amounts.pu.is_monotonic_increasing
    assert not amounts.duplicated(["species", "pu"]).any()
    assert (set(amounts.pu) < set(units.id), set(amounts.species)) == (True, set(species.id))
    assert (amounts.amount > 0).all()
    assert list(species.prop) == [0.3, 0.3]

    options = dict(
        line.split() for line in (directory / "marxan/input.dat").read_text().splitlines()
    )
    assert (directory / "marxan" / options["OUTPUTDIR"]).is_dir()
    for key in ("PUNAME", "SPECNAME", "PUVSPRNAME", "BOUNDNAME"):
        text = (directory / "marxan" / options["INPUTDIR"] / options[key]).read_bytes()
        assert re.fullmatch(rb"[\w.,\r\n-]+", text)  # no byte-order mark, quote or blank


def test_marxan_units_keep_their_ids_costs_and_protection(planned):
    arguments = gpd.read_file(planned.parent / "parcels.gpkg").set_index("parcel")
    reserves = gpd.read_file(planned.parent / "reserves.gpkg").to_crs(arguments.crs).union_all()
    units = marxan(planned / "planning", "pu").set_index("id").loc[arguments.index]
    assert units.cost.to_numpy() == pytest.approx(arguments.price, rel=1e-5)
    protected = arguments.intersection(reserves).area > arguments.area / 2
    assert list(units.status) == [*2 * protected[:-1], 3]  # the last is off the map
    assert protected.any()


def test_marxan_borders_are_the_shared_and_outer_edges_once(planned):
    arguments = gpd.read_file(planned.parent / "parcels.gpkg").set_index("parcel").geometry
    borders = marxan(planned / "planning", "bound")
    assert len({frozenset(pair) for pair in borders[["id1", "id2"]].to_numpy()}) == len(borders)
    for unit, shape in arguments.items():
        own = borders[(borders.id1 == unit) | (borders.id2 == unit)]
        assert own.boundary.sum() == pytest.approx(shape.length / 1000, rel=1e-3)
    for item, other, km in borders.query("id1 != id2").itertuples(index=False):
        shared = shapely.intersection(arguments[item].exterior, arguments[other].buffer(0.01))
        assert km == pytest.approx(shared.length / 1000, rel=1e-3, abs=1e-3)


def test_prioritizr_gets_a_column_for_each_feature(planned):
    directory = planned / "planning"
    units = gpd.read_file(directory / "prioritizr/units.gpkg").set_index("id")
    features, occupied = (
        pd.read_csv(directory / "prioritizr/features.csv"),
        summaries(directory, "occupied_km2"),
    )
    assert not units.isna().any(axis=None)
    assert units.locked_in.dtype == units.locked_out.dtype == bool
    assert not (units.locked_in & units.locked_out).any()
    assert units.is_valid.all()
    for feature in features.itertuples():
        expected = occupied[feature.species].fillna(0).loc[units.index]
        is_surveyed = summaries(directory, "extrapolated_share")[feature.species].fillna(0) == 0
        amounts = units[feature.name]
        assert amounts[is_surveyed].to_numpy() == pytest.approx(expected[is_surveyed], rel=1e-5)
        assert (amounts[~is_surveyed] < expected[~is_surveyed]).all()


def test_zonation_rasters_share_one_grid_and_are_all_listed(planned):
    directory = planned / "planning/zonation"
    lines = (directory / "settings.z5").read_text().splitlines()
    settings = dict(line.split(" = ") for line in lines)
    features = pd.read_csv(directory / settings["feature list file"], sep=r"\s+")
    assert (list(features), len(features)) == (["weight", "filename"], 2)
    grids = set()
    for name in [*features.filename, settings["hierarchic mask layer"]]:
        with rasterio.open(directory / name) as raster:
            grids.add((raster.shape, raster.transform, raster.crs.to_epsg(), raster.count))
            values = raster.read(1)
        assert 0 <= values.min() < values.max() <= 1
    assert len(grids) == 1
    assert values.dtype == np.uint8


def test_cautious_exports_hold_the_lower_bound_of_the_scenario(planned, tmp_path):
    units = planned.parent / "parcels.gpkg"
    write_plan(planned, tmp_path, species="lark", units=units, amount="lower", scenario="wet")
    amounts = marxan(tmp_path, "puvspr").set_index("pu").amount
    expected = summaries(tmp_path, "occupied_km2_lower", "wet")["lark"].dropna()
    is_surveyed = summaries(tmp_path, "extrapolated_share", "wet")["lark"].dropna() == 0
    assert amounts[is_surveyed].to_dict() == pytest.approx(
        expected[is_surveyed].to_dict(), rel=1e-5
    )
    assert (amounts[~is_surveyed] <= expected[~is_surveyed] * (1 + 1e-5)).all()
    with (
        rasterio.open(tmp_path / "zonation/lark.tif") as feature,
        rasterio.open(planned / "lark/scenarios/wet/occupancy_lower.tif") as lower,
    ):
        assert feature.read() == pytest.approx(lower.read(), abs=1e-6)


def test_export_names_are_unique_ascii_identifiers():
    names = make_ascii_names(
        ["Cost", "Öl's pipit", "Ol s Pipit", "森", "2-spot", "NUL", "a, b"]
    ).values()
    assert len(set(names)) == 7
    assert all(re.fullmatch(r"[a-z][a-z0-9_]*", name) for name in names)
    assert {"cost", "nul"}.isdisjoint(names)
