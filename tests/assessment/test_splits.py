import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from isdm_gis.assessment.splits import NO_FOLD, Folds, Keys
from isdm_gis.core.errors import InputError
from isdm_gis.geo.points import LONGITUDE_LATITUDE, Points
from isdm_gis.modeling.pointwise import compute_location_keys
from tests.projects import GRID


def draw(place, shares, site=None, block=None, seed=1):
    keys = Keys(place + 0j, None if block is None else block + 0j)
    site = np.arange(len(place)) if site is None else site
    return Folds.draw(keys, site, np.ones(len(place), bool), shares, seed).find_folds(keys)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 500), min_size=5, max_size=30), st.integers(0, 99))
def test_no_fold_is_empty_however_uneven_the_places(sizes, seed):
    place = np.repeat(np.arange(len(sizes)), sizes)
    assert set(draw(place, [0.2] * 5, seed=seed)) == {0, 1, 2, 3, 4}
    assert set(draw(place, [0.2], seed=seed)) == {0, NO_FOLD}


def test_folds_are_even_keep_places_and_sites_whole_and_ignore_row_order():
    rng = np.random.default_rng(0)
    place = rng.integers(3000, size=6000)
    site = np.where(place < 400, place // 2, 1000 + np.arange(6000))
    fold = draw(place, [0.25] * 4, site)
    assert np.bincount(fold) == pytest.approx([1500] * 4, abs=15)
    assert pd.Series(fold).groupby(place).nunique().max() == 1
    assert pd.Series(fold).groupby(site).nunique().max() == 1
    order = rng.permutation(6000)
    assert (draw(place[order], [0.25] * 4, site[order]) == fold[order]).all()
    assert (draw(place, [0.25] * 4, site, seed=2) != fold).mean() > 0.6


def test_sites_on_borders_do_not_join_blocks():
    place = np.arange(1, 1000)
    site, block = (place + 1) // 2, place // 100  # a site lies across every border
    fold = pd.Series(draw(place, [0.2] * 5, site, block))
    assert fold.groupby(site).nunique().max() == 1
    assert fold[place % 100 > 0].groupby(block[place % 100 > 0]).nunique().max() == 1
    assert fold.nunique() == 5


def test_a_place_that_only_a_variant_has_goes_with_its_block():
    place = np.arange(100) + 0j
    keys, marks = Keys(place, place.real // 10 + 0j), np.ones(100, bool)
    folds = Folds.draw(keys, np.arange(100), marks, [0.5, 0.5], 1)
    assert (folds.find_folds(Keys(place + 0.5, keys.block)) == folds.find_folds(keys)).all()
    assert (folds.find_folds(Keys(place + 0.5, keys.block + 50)) == NO_FOLD).all()


def test_a_place_is_the_same_in_any_crs():
    places = GRID.get_cell_centres(np.arange(500))
    degrees = places.to_crs(LONGITUDE_LATITUDE)
    turned = Points(degrees.x + 360, degrees.y, LONGITUDE_LATITUDE)
    assert (compute_location_keys(places) == compute_location_keys(degrees)).all()
    assert (compute_location_keys(places) == compute_location_keys(turned)).all()
    assert len(set(compute_location_keys(places))) == 500


def test_too_few_places_are_refused():
    with pytest.raises(InputError, match="3 separate places or blocks"):
        draw(np.arange(30) % 3, [0.2] * 5)
