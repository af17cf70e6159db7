"""DEM cells at 0 m: sea is unmapped, a nodata collar creates no false slope, and low land is mapped."""

import numpy as np
import pytest
from affine import Affine
from scipy import ndimage
from studies import CRS, HILLS, SHAPE, TRANSFORM, build_points, save_raster, simulate_field

from landslide_lsm.config.study import read_study
from landslide_lsm.data.inventory import read_inventory
from landslide_lsm.data.layers import load_layers
from landslide_lsm.errors import InputError
from landslide_lsm.factors.stack import FactorStack
from landslide_lsm.io import nodata as glance
from landslide_lsm.io import rasters

ROWS, COLUMNS = np.indices(SHAPE)
RADIUS = np.hypot(ROWS - 30, COLUMNS - 35)
COAST = np.maximum(8 * (45 - COLUMNS) + 50 * np.sin(ROWS / 6), 0)
IS_SEA = COAST == 0
LOW_HILLS = 60 + 8 * simulate_field(1)


@pytest.fixture
def load_dem(tmp_path):
    def load_dem(elevations, keys="", study_text="", crs=CRS, transform=TRANSFORM, **options):
        save_raster(tmp_path / "dem.tif", elevations, crs, transform, **options)
        (tmp_path / "study.toml").write_text(f'dem = {{ path = "dem.tif"{", " + keys if keys else ""} }}\n{study_text}')
        return load_layers(read_study(tmp_path))

    return load_dem


def compute_horn_slope_deg(elevations):
    gradients = [ndimage.sobel(elevations.astype(float), axis) / (8 * 30) for axis in (0, 1)]
    return np.degrees(np.arctan(np.hypot(*gradients)))


COASTS = {
    "float": COAST,
    "integer": np.ceil(COAST).astype("i2"),
    "cliffs": COAST + 60 * ~IS_SEA,
    "high cliffs along half of the shore": COAST + 250 * ~IS_SEA * (ROWS < 30),
    "island": np.maximum(200 - 8 * RADIUS, 0),
    "polder behind a dyke": np.select([COLUMNS > 50, COLUMNS == 50, COLUMNS > 35], [0, 4, -2.5], 8 * (36 - COLUMNS)),
}


@pytest.mark.parametrize("tag", [None, -32768])
@pytest.mark.parametrize("name", COASTS)
def test_sea_is_unmapped_and_shore_slope_is_preserved(load_dem, name, tag):
    elevations = COASTS[name]
    layers = load_dem(elevations, nodata=tag)
    assert np.array_equal(layers.valid_mask, elevations != 0)
    assert layers.area_km2 == pytest.approx(np.count_nonzero(elevations) * 900e-6)
    is_compared = (elevations != 0) & ndimage.binary_erosion(np.ones(SHAPE))
    slope_deg = FactorStack(layers).read(["slope"])[0]
    np.testing.assert_allclose(slope_deg[is_compared], compute_horn_slope_deg(elevations)[is_compared], atol=0.01)


HILLSIDE = np.maximum(8 * (20 - COLUMNS), 0)
LOW_LANDS = {
    "float polder": HILLSIDE - np.abs(simulate_field(2)) - 0.01,
    "integer polder": np.int16(HILLSIDE + np.round(simulate_field(2, 6) - 0.5)),
    "integer delta above the sea": np.int16(np.maximum(np.round((69 - COLUMNS) / 14 + 0.2 * simulate_field(2)), 0)),
    "noisy integer delta": np.int16(HILLSIDE + np.round(np.random.default_rng(0).normal(0, 0.8, SHAPE))),
    "depression below the sea": np.int16(np.round((HILLS - 1000) / 10)),
    "small lake at 0 m": np.maximum(6 * (RADIUS - 8), 0),
    "lake at 300 m on the border": COAST + 300,
}


@pytest.mark.parametrize("name", LOW_LANDS)
def test_low_land_and_lakes_are_mapped(load_dem, name):
    layers = load_dem(LOW_LANDS[name])
    assert layers.valid_mask.all()
    assert not layers.notes


def test_lagoon_is_sea(load_dem):
    assert np.array_equal(load_dem(np.maximum(6 * (RADIUS - 22), 0)).valid_mask, RADIUS > 22)


def test_sea_key_overrides_detection(load_dem):
    assert load_dem(COAST, "sea = false").valid_mask.all()
    polder = LOW_LANDS["integer polder"]
    assert np.array_equal(load_dem(polder, "sea = true").valid_mask, polder != 0)
    assert np.array_equal(np.isnan(load_dem(COAST, "nodata = 0").elevation), IS_SEA)


def test_ambiguous_zero_region_requires_a_key(load_dem):
    elevations = np.where(COLUMNS > 55, 0, LOW_HILLS)
    with pytest.raises(InputError, match="dem.tif: .*sea = true.*nodata = 0"):
        load_dem(elevations)
    assert np.array_equal(load_dem(elevations, "sea = true").elevation, elevations)
    assert np.array_equal(np.isnan(load_dem(elevations, "nodata = 0").elevation), COLUMNS > 55)


def test_sea_is_excluded_from_area_and_its_landslides_are_counted(load_dem, tmp_path):
    save_raster(tmp_path / "area.tif", np.uint8(ROWS < 40))
    build_points([75, 69]).to_file(tmp_path / "slides.gpkg")
    layers = load_dem(COAST, study_text='area = "area.tif"\ninventory = "slides.gpkg"')
    assert np.array_equal(layers.valid_mask, ~IS_SEA & (ROWS < 40))
    assert read_inventory(layers.study.inventory, layers).exclusion_counts == {"in the sea": 1}


CLIPPED = np.where(RADIUS < 28, np.maximum(HILLS - 950, 0), 0)


def test_coarsening_excludes_collar_and_sea(load_dem):
    blocks = CLIPPED.reshape(30, 2, 35, 2)
    is_inland_boundary = ((blocks == 0).sum(axis=(1, 3)) == 1) & (RADIUS[::2, ::2] > 27)
    elevation = load_dem(CLIPPED, study_text="cell_size = 60").elevation[:, :]
    np.testing.assert_allclose(elevation[is_inland_boundary], blocks.sum(axis=(1, 3))[is_inland_boundary] / 3, 1e-5)
    is_land = IS_SEA.reshape(30, 2, 35, 2).sum(axis=(1, 3)) <= 2
    assert np.array_equal(load_dem(COAST, study_text="cell_size = 60").valid_mask, is_land)


@pytest.mark.parametrize(
    "elevations",
    [COAST, CLIPPED, COASTS["island"], LOW_LANDS["small lake at 0 m"], np.where(RADIUS < 4, 0, LOW_HILLS)],
    ids=["coast", "clipped", "island", "lake", "void"],
)
def test_block_and_window_size_invariance(load_dem, monkeypatch, elevations):
    expected = load_dem(elevations)
    monkeypatch.setattr(glance, "SAMPLE_BLOCK_SIZE", 4)
    monkeypatch.setattr(rasters.Raster, "list_read_windows", lambda raster, shape: raster.grid.list_windows(7))
    actual = load_dem(elevations)
    np.testing.assert_array_equal(actual.valid_mask, expected.valid_mask)
    np.testing.assert_array_equal(actual.elevation, expected.elevation)


def test_sea_in_a_dem_in_feet_and_degrees(load_dem):
    layers = load_dem(COAST / 0.3048, 'unit = "ft"', crs="EPSG:4326", transform=Affine(3e-4, 0, 10, 0, -3e-4, 44))
    assert np.array_equal(layers.valid_mask, ~IS_SEA)


@pytest.mark.parametrize("area", ["ecuador", "gerecse", "gorkha", "iburi", "inje", "kaghan"])
def test_real_terrain_as_coast_and_clipped_coast(shared, load_dem, area):
    source = load_layers(read_study(shared / area).model_copy(update={"factors": {}, "area": None}))
    top, left = (size // 2 - 120 for size in source.grid.shape)
    terrain = source.elevation[top : top + 240, left : left + 240]
    elevations = np.ceil(np.maximum(np.nan_to_num(terrain - np.nanquantile(terrain, 0.45)), 0)).astype("i2")
    georeference = {"crs": source.grid.crs.to_wkt(), "transform": source.grid.transform, "nodata": -32768}

    coast = load_dem(elevations, **georeference)
    assert coast.valid_mask[:, :][elevations > 0].all()
    assert coast.sea_mask[:, :][elevations == 0].mean() > 0.98
    assert np.isnan(coast.elevation[:, :]).mean() < 0.001

    is_inside = np.hypot(*(np.indices(elevations.shape) - 120)) < 110
    clipped = load_dem(elevations * is_inside, **georeference)
    assert clipped.valid_mask[:, :][is_inside & (elevations > 0)].all()
    assert np.isnan(clipped.elevation[:, :][~is_inside]).all()
