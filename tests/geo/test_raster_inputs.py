"""Rasters as they are downloaded."""

import zipfile

import numpy as np
import pytest
import rasterio
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from pyproj import CRS

from isdm_gis import InputError, make_grid
from isdm_gis.core.progress import collect_notices
from isdm_gis.geo.points import Points
from isdm_gis.geo.raster.source import RasterFile
from tests.rasters import (
    LOCAL,
    NORTH,
    UTM,
    WEST,
    get_cell_centres,
    make_plain_grid,
    measure,
    write_tif,
)

VALUES = np.random.default_rng(0).uniform(100, 200, (12, 12)).astype(np.float32)
SAME = make_plain_grid((12, 12), 30)
COARSE = make_plain_grid((3, 3), 120)


def with_hole(value, dtype=np.float32):
    values = VALUES.astype(dtype)
    values[0, 0] = value
    return values


@pytest.mark.parametrize(
    ("sentinel", "dtype", "formatted"),
    [
        (-9999, np.float32, "-9999"),
        (-999.9, np.float32, "-999.9"),
        (-3.4028235e38, np.float32, "-3.4e+38"),
        (-3.4e38, np.float64, "-3.4e+38"),
        (1e20, np.float32, "1e+20"),
        (-32768, np.int16, "-32768"),
        (65535, np.uint16, "65535"),
        (65534, np.uint16, "65534"),
        (-99, np.int16, "-99"),
        (-99.9, np.float32, "-99.9"),
        (-999.99, np.float32, "-999.99"),
        (-9998, np.int16, "-9998"),
        (-1e10, np.float32, "-1e+10"),
    ],
)
def test_untagged_sentinel_is_rejected_until_the_message_is_followed(
    tmp_path, sentinel, dtype, formatted
):
    path = write_tif(tmp_path / "a.tif", with_hole(sentinel, dtype))
    with pytest.raises(InputError) as error:
        measure(COARSE, raster=path)
    assert f"Give nodata = {formatted} " in str(error.value)
    mean = measure(COARSE, raster=path, nodata=float(formatted))[0, 0]
    assert mean == pytest.approx(VALUES.astype(dtype)[:4, :4].ravel()[1:].mean())


@pytest.mark.parametrize("sentinels", [[127], [250], [253], [255], [254, 255]])
def test_untagged_background_in_a_percentage_is_rejected(tmp_path, sentinels):
    percent = (VALUES - 100).astype(np.uint8)
    percent[0, : len(sentinels)] = sentinels
    with pytest.raises(InputError, match=f"nodata = {sentinels[-1]}"):
        measure(COARSE, raster=write_tif(tmp_path / "canopy.tif", percent))


def test_real_values_that_equal_a_sentinel_are_kept(tmp_path):
    depths = -np.arange(856, 1000, dtype=np.int16).reshape(12, 12)
    assert_array_equal(measure(SAME, raster=write_tif(tmp_path / "a.tif", depths)), depths)
    isolated = write_tif(tmp_path / "b.tif", with_hole(9999))
    assert measure(SAME, raster=isolated, nodata=[])[0, 0] == 9999


@pytest.mark.parametrize("background", [0, 250])
def test_nlcd_background_stays_out_of_fractions_and_majorities(tmp_path, background):
    cover = np.full((4, 8), background, np.uint8)
    cover[0, :4] = 41, 41, 41, 82
    path, grid = write_tif(tmp_path / "nlcd.tif", cover), make_plain_grid((1, 2), 120)
    with collect_notices() as notices:
        assert_array_equal(measure(grid, raster=path, classes=[41, 42]), [[0.75, np.nan]])
    assert "background" in notices[0]
    assert_array_equal(measure(grid, raster=path, derive="majority"), [[41, np.nan]])


def test_mistyped_class_is_reported_and_nlcd_is_still_known(tmp_path):
    cover = np.array([[41, 42, 43], [82, 21, 0], [0, 0, 0]], np.uint8)
    path, grid = write_tif(tmp_path / "nlcd.tif", cover), make_plain_grid((1, 1), 90)
    with collect_notices() as notices:
        assert measure(grid, raster=path, classes=[41, 42, 34]) == np.float32(0.4)
    assert "[34], which NLCD lacks" in notices[0]


def test_zero_beside_only_the_classes_asked_for_is_ambiguous(tmp_path):
    path = write_tif(tmp_path / "forest.tif", np.array([[41, 0], [0, 0]], np.uint8))
    grid = make_plain_grid((1, 1), 60)
    with pytest.raises(InputError, match="background or all other land"):
        measure(grid, raster=path, classes=41)
    assert measure(grid, raster=path, classes=41, nodata=[]) == 0.25
    assert measure(grid, raster=path, classes=41, nodata=0) == 1


def test_zero_is_a_class_of_other_legends(tmp_path):
    path = write_tif(tmp_path / "modis.tif", np.array([[0, 0], [4, 12]], np.float32))
    with collect_notices() as notices:
        assert measure(make_plain_grid((1, 1), 60), raster=path, classes=4) == 0.25
    assert "nodata = 0" in notices[0]


def test_packed_integers_are_masked_and_then_scaled(tmp_path):
    stored = with_hole(-1, np.int16)
    with rasterio.open(write_tif(tmp_path / "a.tif", stored, nodata=-1), "r+") as raster:
        raster.scales, raster.offsets = [0.1], [-11]  # so that the real value 100 becomes -1
    expected = np.where(stored == -1, np.nan, stored * 0.1 - 11)
    assert_allclose(measure(SAME, raster=tmp_path / "a.tif"), expected, atol=1e-6)


def test_mask_band_marks_nodata(tmp_path):
    with rasterio.open(write_tif(tmp_path / "a.tif", VALUES), "r+") as raster:
        raster.write_mask(VALUES > 120)
    assert_array_equal(np.isnan(measure(SAME, raster=tmp_path / "a.tif")), VALUES <= 120)


def test_fill_repoints_nodata_before_averaging_but_not_beyond_the_file(tmp_path):
    path = write_tif(tmp_path / "a.tif", np.array([[8.5, np.nan], [np.nan, np.nan]]))
    assert_array_equal(measure(make_plain_grid((1, 2), 60), raster=path, fill=0), [[2.125, np.nan]])


def test_bands_must_be_named_and_a_name_comes_before_a_number(tmp_path):
    path = write_tif(tmp_path / "a.tif", [VALUES, VALUES + 1], names=["2", "rain"])
    with pytest.raises(InputError, match=r"several bands.*'1: 2', '2: rain'"):
        measure(SAME, raster=path)
    with pytest.raises(InputError, match="no single band 'snow'"):
        measure(SAME, raster=path, band="snow")
    assert_array_equal(measure(SAME, raster=path, band="rain"), VALUES + 1)
    assert_array_equal(measure(SAME, raster=path, band=2), VALUES)


@pytest.mark.parametrize("legend", [[41, 82], [1, 2, 3, 4], np.arange(111, 523, 11)])
def test_class_codes_are_not_averaged_unless_declared_continuous_values(tmp_path, legend):
    codes = np.random.default_rng(0).choice(legend, (48, 48)).astype(np.int16)
    path, grid = write_tif(tmp_path / "a.tif", codes), make_plain_grid((1, 1), 48 * 30)
    with pytest.raises(InputError, match="class codes"):
        measure(grid, raster=path)
    assert measure(grid, raster=path, derive="mean") == pytest.approx(codes.mean())


@pytest.mark.parametrize("legend", [np.arange(1, 45), [7292, 7296, 7302, 7303, 7980, 9001]])
def test_long_legends_and_large_codes_are_known_by_their_patches(tmp_path, legend):
    codes = np.random.default_rng(0).choice(legend, (24, 24)).repeat(4, 0).repeat(4, 1)
    path = write_tif(tmp_path / "a.tif", codes.astype(np.int16))
    with pytest.raises(InputError, match="class codes"):
        measure(make_plain_grid((3, 3), 960), raster=path)


def test_class_codes_are_neither_combined_nor_sloped(tmp_path):
    years = np.random.default_rng(0).choice([1, 4, 9, 12], (9, 12, 12)).astype(np.uint8)
    with pytest.raises(InputError, match="class codes"):
        measure(COARSE, raster=write_tif(tmp_path / "a.tif", years), combine="mean")
    with rasterio.open(write_tif(tmp_path / "b.tif", years[0]), "r+") as raster:
        raster.update_tags(1, LAYER_TYPE="thematic")
    with pytest.raises(InputError, match="class codes"):
        measure(COARSE, raster=raster.name, derive="slope")


def test_level_ground_and_sparse_cover_are_not_taken_for_classes(tmp_path):
    rng = np.random.default_rng(0)
    plain = 200 + np.add.outer(np.arange(96), np.arange(96)) // 5
    cover = rng.integers(20, 90, (96, 96)) * (np.arange(96) % 48 > 40)
    for continuous in (plain, cover):
        path = write_tif(tmp_path / "a.tif", continuous.astype(np.int16))
        actual = measure(make_plain_grid((3, 3), 960), raster=path)
        assert_allclose(actual, continuous.reshape(3, 32, 3, 32).mean(axis=(1, 3)), rtol=1e-6)


def test_continuous_values_have_no_classes(tmp_path):
    with pytest.raises(InputError, match="are integers"):
        measure(COARSE, raster=write_tif(tmp_path / "a.tif", VALUES), classes=[100])


def test_raster_with_no_crs_is_rejected_with_both_extents(tmp_path):
    path = write_tif(tmp_path / "a.tif", VALUES, crs=None)
    with pytest.raises(InputError, match=r"no CRS.*x 500000 to 500360.*grid spans longitude -75"):
        measure(SAME, raster=path)
    assert_array_equal(measure(SAME, raster=path, crs="EPSG:32618"), VALUES)


def test_raster_elsewhere_is_rejected_with_both_extents(tmp_path):
    path = write_tif(tmp_path / "a.tif", VALUES, 1, 10, 20, "EPSG:4326")
    with pytest.raises(InputError, match=r"misses.*longitude 10 to 22.*grid spans longitude -75"):
        measure(SAME, raster=path)


def test_local_crs_works_only_with_itself(tmp_path):
    path = write_tif(tmp_path / "a.tif", VALUES, crs=LOCAL)
    assert_array_equal(measure(make_grid(like=path), raster=path), VALUES)
    with pytest.raises(InputError, match="local CRS"):
        measure(SAME, raster=path)


def test_truncated_download_is_rejected(tmp_path):
    path = write_tif(tmp_path / "a.tif", np.tile(VALUES, (20, 20)), compress="deflate")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=r"a\.tif.*download is complete"):
        measure(make_plain_grid((2, 2), 3600), raster=path)


@pytest.mark.parametrize(
    ("driver", "name"), [("EHdr", "a.bil"), ("HFA", "a.img"), ("AAIGrid", "a.asc")]
)
def test_other_formats_in_an_odd_directory(tmp_path, driver, name):
    directory = tmp_path / "données [1991] x"
    directory.mkdir()
    path = write_tif(directory / name, with_hole(-9999), driver=driver, nodata=-9999)
    assert_allclose(measure(SAME, raster=path), with_hole(np.nan), rtol=1e-6)


@pytest.mark.parametrize("argument", ["list", "pattern", "folder", "zip"])
@pytest.mark.parametrize("derive", ["mean", "slope"])
def test_overlapping_tiles_give_what_the_whole_gives(tmp_path, argument, derive):
    directory = tmp_path / "tiles"
    directory.mkdir()
    tiles = [
        write_tif(
            directory / f"{row}_{column}.tif",
            VALUES[row : row + 7, column : column + 7],
            west=WEST + 30 * column,
            north=NORTH - 30 * row,
        )
        for row in (0, 5)
        for column in (0, 5)
    ]
    with zipfile.ZipFile(tmp_path / "tiles.zip", "w") as archive:
        for tile in tiles:
            archive.write(tile, f"inner/{tile.name}")
    variants = {
        "list": tiles,
        "pattern": directory / "*.tif",
        "folder": directory,
        "zip": f"{directory}.zip",
    }
    full = measure(COARSE, raster=write_tif(tmp_path / "a.tif", VALUES), derive=derive)
    assert_array_equal(measure(COARSE, raster=variants[argument], derive=derive), full)


def test_tiles_with_different_pixels_are_weighted_by_area(tmp_path):
    fine = write_tif(tmp_path / "a.tif", np.full((12, 3), 1.5), size=10)
    coarse = write_tif(tmp_path / "b.tif", np.full((4, 3), 5.5), west=WEST + 30)
    assert measure(make_plain_grid((1, 1), 120), raster=[fine, coarse]) == 4.5


@pytest.mark.parametrize("size", [600, 10])
def test_ground_under_tiles_of_two_utm_zones_counts_once(tmp_path, size):
    """A ramp, whose mean is its value at the centre. The tiles have an empty margin."""
    tiles = []
    for crs, pixel, start in ((UTM, 20, -300), ("EPSG:32617", 15, 1100)):
        corner = Points(np.array([WEST + start]), np.array([NORTH + 300]), CRS(UTM)).to_crs(
            CRS(crs)
        )
        tile = make_plain_grid((1200 // pixel, 1800 // pixel), pixel, corner.x[0], corner.y[0], crs)
        ramp = (get_cell_centres(tile).to_crs(UTM).x.to_numpy() - WEST).reshape(tile.shape)
        ramp[:, :3] = np.nan
        tiles.append(write_tif(tmp_path / f"{pixel}.tif", ramp, crs=crs, transform=tile.transform))
    grid = make_plain_grid((600 // size, 2400 // size), size)
    assert_allclose(measure(grid, raster=tiles).ravel(), get_cell_centres(grid).x - WEST, atol=10)
    with pytest.raises(InputError, match="fill would hide"):
        measure(grid, raster=tiles, fill=0)


@pytest.mark.parametrize(
    ("unit", "crs", "metres"),
    [
        ("cm", UTM, 0.01),
        ("millimeters", UTM, 0.001),
        ("Meters", UTM, 1),
        ("", "EPSG:32618+8228", 0.3048),
    ],
)
def test_heights_count_in_the_unit_that_is_stated(tmp_path, unit, crs, metres):
    ramp = np.tile(np.arange(12) * 30.012 / metres, (12, 1))
    with rasterio.open(write_tif(tmp_path / "a.tif", ramp), "r+") as raster:
        raster.units = [unit]
    assert_allclose(measure(COARSE, raster=raster.name, derive="slope", crs=crs), 45, atol=0.001)


def test_files_of_months_need_combine(tmp_path):
    months = [write_tif(tmp_path / f"ppt_{month}.tif", VALUES * month) for month in (1, 2, 3)]
    with pytest.raises(InputError, match="3 layers, and not tiles"):
        measure(SAME, raster=tmp_path)
    for combine, factor in {"sum": 6, "mean": 2, "min": 1, "max": 3}.items():
        assert_allclose(measure(SAME, raster=months, combine=combine), VALUES * factor, rtol=1e-6)
    write_tif(months[1], with_hole(np.nan))
    assert np.isnan(measure(SAME, raster=months, combine="sum")).sum() == 1


@pytest.mark.parametrize("size", [30, 25])
def test_different_layers_over_the_same_ground_are_rejected(tmp_path, size):
    write_tif(tmp_path / "dem.tif", VALUES)
    write_tif(tmp_path / "rain.tif", VALUES[:10] * 5, size)
    with pytest.raises(InputError, match="not tiles of one layer"):
        measure(COARSE, raster=tmp_path)


def test_clips_to_neighbouring_counties_are_tiles(tmp_path):
    east = np.triu(np.ones((12, 12), bool), 1)
    write_tif(tmp_path / "west.tif", np.where(east, np.nan, VALUES))
    write_tif(tmp_path / "east.tif", np.where(east, VALUES, np.nan)[:, 1:], west=WEST + 30)
    assert_array_equal(measure(SAME, raster=tmp_path), VALUES)


def test_only_the_needed_window_of_a_large_raster_is_read(tmp_path, monkeypatch):
    path = tmp_path / "nation.tif"
    corner = rasterio.Affine(30, 0, WEST - 30 * 20_000, 0, -30, NORTH + 30 * 20_000)
    profile = {"dtype": "float32", "crs": SAME.crs, "transform": corner, "nodata": 0}
    with rasterio.open(
        path, "w", "GTiff", 40_000, 40_000, 1, tiled=True, sparse_ok=True, **profile
    ) as raster:
        raster.write(VALUES, 1, window=((20_000, 20_012), (20_000, 20_012)))
    read, sizes = RasterFile.read, []

    def count_reads(*arguments):
        window = read(*arguments)
        sizes.append(window.size)
        return window

    monkeypatch.setattr(RasterFile, "read", count_reads)
    means = measure(COARSE, raster=path)
    assert_allclose(means, VALUES.reshape(3, 4, 3, 4).mean(axis=(1, 3)), rtol=1e-6)
    assert 144 <= sum(sizes) < 3000


def write_netcdf(
    path, year=2000, engine="h5netcdf", order=("time", "lat", "lon"), calendar="standard"
):
    """A world of 10° cells from 0 to 360, where `code` is longitude + 1000 × latitude + month."""
    coords = {
        "time": xr.date_range(f"{year}-01", periods=12, freq="MS", calendar=calendar),
        "lat": np.arange(-85.0, 90, 10),
        "lon": np.arange(5.0, 360, 10),
    }
    file = xr.Dataset(coords=coords)
    file["code"] = (file.lon + 1000 * file.lat + file.time.dt.month).transpose(*order)
    file["other"] = file.code * 0
    file.lat.attrs["units"], file.lon.attrs["units"] = "degrees_north", "degrees_east"
    file.to_netcdf(path, engine=engine)
    return path


@pytest.mark.parametrize(
    "style",
    [{}, {"engine": "scipy"}, {"order": ("time", "lon", "lat")}, {"calendar": "360_day"}],
    ids=["netcdf4", "netcdf3", "longitude first", "360 days"],
)
@pytest.mark.parametrize("bounds", [[-20, 10, 20, 30], [160, 10, -160, 30]], ids=["0", "180"])
def test_netcdf_is_georeferenced_correctly(tmp_path, style, bounds):
    path = write_netcdf(tmp_path / "é b.nc", **style)
    grid = make_grid(bounds=bounds, resolution="10deg")
    expected = (bounds[0] + np.array([5, 15, 25, 35])) % 360 + np.array([[25_003], [15_003]])
    assert_array_equal(measure(grid, raster=path, variable="code", time="2000-03"), expected)


def test_cell_across_the_seam_of_a_world_raster_takes_both_sides(tmp_path):
    path = write_netcdf(tmp_path / "a.nc")
    grid = make_plain_grid((1, 1), 20, -10, 10, "EPSG:4326")
    assert measure(grid, raster=path, variable="code", band=1) == pytest.approx(181)


def test_netcdf_with_uneven_latitudes_is_rejected(tmp_path):
    with xr.open_dataset(write_netcdf(tmp_path / "a.nc")) as file:
        uneven = file.assign_coords(lat=file.lat.where(file.lat != -45, -41))
        uneven.to_netcdf(tmp_path / "b.nc", engine="h5netcdf")
    with pytest.raises(InputError, match="'lat' does not run in equal steps"):
        measure(SAME, raster=tmp_path / "b.nc", variable="code", band=1)


def test_netcdf_variable_as_template(tmp_path):
    assert make_grid(like=write_netcdf(tmp_path / "a.nc"), variable="code").bounds == (
        0,
        -90,
        360,
        90,
    )


def test_period_runs_across_yearly_files(tmp_path):
    paths = [write_netcdf(tmp_path / f"{year}.nc", year) for year in (1999, 2000, 2001)]
    grid = make_plain_grid((1, 1), 10, 0, 10, "EPSG:4326")
    keys = {"variable": "code", "time": ["1999-12", "2000-02"], "combine": "mean"}
    assert measure(grid, raster=paths, **keys) == 5005 + (12 + 1 + 2) / 3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "variables 'code', 'other'"),
        ({"variable": "cod"}, "Did you mean 'code'"),
        ({"variable": "code"}, "band or time, from '1: 2000-01-01'"),
        ({"variable": "code", "time": 2000}, "12 steps.*combine"),
        ({"variable": "code", "time": [2000, 2005], "combine": "sum"}, "no time step in '2005'"),
        ({"variable": "code", "time": ["2000-05", "2000-02"]}, "ends before it starts"),
    ],
)
def test_netcdf_choices_are_never_guessed(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        measure(SAME, raster=write_netcdf(tmp_path / "a.nc"), **keys)


def test_netcdf_missing_value_beside_a_fill_value_is_nodata(tmp_path):
    array = xr.DataArray(with_hole(-99), {"lat": 11.5 - np.arange(12), "lon": np.arange(12) + 0.5})
    array.attrs = {"_FillValue": np.float32(-7), "missing_value": np.float32(-99)}
    array.to_dataset(name="a").to_netcdf(tmp_path / "a.nc", engine="scipy")
    values = measure(make_plain_grid((12, 12), 1, 0, 12, "EPSG:4326"), raster=tmp_path / "a.nc")
    assert_array_equal(values, with_hole(np.nan))
