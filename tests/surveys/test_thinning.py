from itertools import pairwise

import h3
import numpy as np
import pandas as pd
import pytest

from isdm_gis import InputError, thin
from isdm_gis.geo.points import LONGITUDE_LATITUDE, Points
from isdm_gis.surveys.operations.thin import index_hexagons
from tests.surveys.downloads import read


@pytest.fixture
def records():
    rng = np.random.default_rng(0)
    places = rng.uniform((-77.1, 41), (-77, 41.1), (600, 2))[rng.integers(600, size=3000)]
    table = pd.DataFrame(places, columns=["longitude", "latitude"])
    return table.assign(id=range(3000), bird=rng.integers(2, size=3000))


def hexagons(table, resolution=8):
    places = zip(table["latitude"], table["longitude"], strict=True)
    return [h3.latlng_to_cell(*place, resolution) for place in places]


@pytest.mark.parametrize(("spacing", "resolution"), [("1km", 8), ("3km", 7), (300, 9)])
def test_one_record_from_every_hexagon(records, spacing, resolution):
    thinned = thin(records, spacing)
    cells = hexagons(thinned, resolution)
    assert sorted(cells) == sorted(set(hexagons(records, resolution)))
    real_area = np.mean([h3.cell_area(cell) for cell in cells])
    assert thinned.attrs["hexagons"]["resolution"] == resolution
    assert thinned.attrs["hexagons"]["area_km2"] == pytest.approx(real_area)


def test_the_draw_depends_on_the_seed_alone(records):
    chosen = set(thin(records)["id"])
    assert set(thin(records.sample(frac=1, random_state=1))["id"]) == chosen
    assert set(thin(records.assign(bird=1 - records["bird"]))["id"]) == chosen
    assert set(thin(records[["bird", "id", "latitude", "longitude"]])["id"]) == chosen
    assert len(set(thin(records, seed=2)["id"]) & chosen) < len(chosen) / 4


def test_every_record_is_equally_likely_even_with_only_results_to_tell_them_apart():
    spots = np.repeat(np.arange(4000), 4)
    table = pd.DataFrame({"lon": spots % 80 / 10, "lat": spots // 80 / 10})
    thinned = thin(table.assign(bird=np.tile([1, 0, 0, 0], 4000)))
    # Four standard errors of a share of 0.25 among 4,000.
    assert thinned["bird"].mean() == pytest.approx(0.25, abs=4 * np.sqrt(0.25 * 0.75 / 4000))


def test_records_without_a_place_are_counted(records):
    records.loc[:9, "latitude"] = np.nan
    ledger = pd.DataFrame(thin(records).attrs["ledger"]).set_index("step")["records"]
    assert ledger["missing"] == 10
    assert ledger["read"] == ledger[1:].sum()


def test_a_site_keeps_all_its_visits(records, tmp_path):
    sites = records.assign(site=records.groupby(["longitude", "latitude"]).ngroup())
    sites.to_csv(tmp_path / "a.csv")
    keys = {"path": tmp_path / "a.csv", "detections": "bird", "site": "site", "thin": "1km"}
    table = read({"a": keys}, columns=["site"])["a"].covariates
    kept = sites[sites["site"].isin(table["site"])]
    assert len(kept) == len(table)
    assert sorted(hexagons(kept.drop_duplicates("site"))) == sorted(set(hexagons(records)))


def test_a_spacing_needs_its_unit(records):
    with pytest.raises(InputError, match="unit"):
        thin(records, "1")


@pytest.mark.parametrize("resolution", range(14))
def test_hexagons_are_those_of_h3_all_over_the_earth(resolution):
    rng = np.random.default_rng(resolution)
    spots = [h3.cell_to_latlng(cell) for cell in h3.get_res0_cells()] + [
        (90, 0),
        (-90, 9),
        (5, 180),
    ]
    spots += [h3.cell_to_boundary(h3.latlng_to_cell(*spot, resolution))[0] for spot in spots]
    edges = [np.mean(pair, axis=0) for pair in pairwise(spots[:122])]
    spots = np.repeat([*spots, *edges], 40, axis=0)
    spread = 20 / 7 ** (resolution / 2) * (np.arange(len(spots)) % 40 > 0)
    y, x = (spots + spread[:, None] * rng.uniform(-1, 1, spots.shape)).T
    y, x = np.clip(y, -90, 90), (x + 180) % 360 - 180
    expected = [int(h3.latlng_to_cell(*place, resolution), 16) for place in zip(y, x, strict=True)]
    for rows in (slice(None), slice(41, 80)):  # many faces, and one
        hexagon, cells = index_hexagons(Points(x[rows], y[rows], LONGITUDE_LATITUDE), resolution)
        # A place on a corner belongs to any of three cells, by the last bit of its rounding.
        off_corner = spread[rows] > 0
        assert cells[hexagon][off_corner].tolist() == np.array(expected)[rows][off_corner].tolist()


@pytest.mark.parametrize("label", ["S{}", "{}-with-a-long-common-ending", "é{}"])
def test_text_identifiers_order_the_records_of_one_place(records, label):
    named = records.assign(id=records["id"].map(label.format).mask(records["id"] == 7))
    shuffled = named.sample(frac=1, random_state=2)
    in_chunks = pd.concat([shuffled[:1000], shuffled[1000:]]).assign(bird=0)
    assert set(thin(in_chunks).index) == set(thin(named).index)


def test_one_species_presences_do_not_displace_another_s(records, tmp_path):
    table = records.assign(taxon=np.where(records["id"] < 100, "owl", "wren"))
    table.to_csv(tmp_path / "a.csv")
    keys = {"species_column": "taxon", "presence_only": True, "thin": "1km"}
    sources = {"a": {"path": tmp_path / "a.csv", **keys}}
    alone, together = (
        read(sources, species, ["id"])["a"].select_species("owl").covariates["id"].tolist()
        for species in (["owl"], ["owl", "wren"])
    )
    assert together == alone
    assert sorted(hexagons(table.loc[alone])) == sorted(set(hexagons(table[:100])))
