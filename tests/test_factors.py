"""The written factors against independent oracles, in any coordinate system."""

import shutil
import subprocess

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
from affine import Affine
from pyproj import Geod, Transformer
from studies import HILLS, RAIN, ROCK, TRANSFORM, read_raster, save_raster, simulate_field, write_study

from landslide_lsm import read_study, running_on, write_factors
from landslide_lsm.data.layers import load_layers
from landslide_lsm.factors.stack import FactorStack


def write_dem_study(directory, dem, crs, transform, extra=""):
    save_raster(directory / "dem.tif", np.float32(dem), crs, transform)
    (directory / "study.toml").write_text(f'dem = {{ path = "dem.tif", unit = "m" }}\n{extra}')
    return directory / "study.toml"


@pytest.mark.skipif(not shutil.which("gdaldem"), reason="needs gdaldem on PATH")
def test_slope_and_aspect_match_gdaldem_across_tiles(tmp_path):
    dem_with_voids = HILLS.copy()
    dem_with_voids[20:24, 30:36] = np.nan
    study = write_study(tmp_path, dem=dem_with_voids)
    save_raster(tmp_path / "dem.tif", dem_with_voids, nodata=np.nan)
    with running_on(tile_cells=16):
        write_factors(study, tmp_path / "out")
    for name in ("slope", "aspect"):
        subprocess.run(["gdaldem", name, "-q", tmp_path / "dem.tif", tmp_path / f"{name}.tif"], check=True)
        actual, expected = read_raster(tmp_path / "out" / f"{name}.tif"), read_raster(tmp_path / f"{name}.tif")
        assert (np.isnan(actual) == np.isnan(dem_with_voids)).all()
        assert (expected != -9999).mean() > 0.9
        assert abs((actual - expected + 180) % 360 - 180)[expected != -9999].max() < 0.05


@pytest.mark.parametrize(
    ("crs", "cell_size"),
    [("EPSG:4326", 1 / 3600), ("EPSG:3857", 60), ("+proj=utm +zone=32 +datum=WGS84 +units=ft", 100)],
)
def test_slope_and_distance_are_geodesic(tmp_path, crs, cell_size):
    x, y = Transformer.from_crs(4326, crs, always_xy=True).transform(9, 60)
    transform, (rows, columns) = Affine(cell_size, 0, x, 0, -cell_size, y), np.indices((40, 50)) + 0.5
    lon, lat = Transformer.from_crs(crs, 4326, always_xy=True).transform(*transform @ (columns, rows))
    east, north = Transformer.from_crs(4326, "+proj=aeqd +lon_0=9 +lat_0=60", always_xy=True).transform(lon, lat)
    gpd.GeoSeries([shapely.Point(8.98, 60.01)], crs=4326).to_file(tmp_path / "well.gpkg")
    well = '[factors]\nwell = { path = "well.gpkg", kind = "distance" }'
    write_factors(write_dem_study(tmp_path, 0.3 * east + 0.4 * north, crs, transform, well), tmp_path / "out")

    np.testing.assert_allclose(read_raster(tmp_path / "out" / "slope.tif"), np.degrees(np.arctan(0.5)), atol=0.02)
    np.testing.assert_allclose(read_raster(tmp_path / "out" / "aspect.tif"), 216.87, atol=0.05)
    geodesic = Geod(ellps="WGS84").inv(lon, lat, 0 * lon + 8.98, 0 * lat + 60.01)[2]
    np.testing.assert_allclose(read_raster(tmp_path / "out" / "well.tif"), geodesic, rtol=1e-3)


@pytest.mark.parametrize("crs", ["EPSG:32643", "EPSG:4326"])
def test_single_factor_is_tile_invariant_around_nodata(tmp_path, crs):
    """Factors are read one at a time, because a joint read would use the widest halo for all of them."""
    dem_with_voids = np.where(simulate_field(4, smoothness=1) > 1.8, np.nan, HILLS)
    transform = TRANSFORM if crs == "EPSG:32643" else Affine(0.001, 0, 10, 0, -0.001, 60)
    save_raster(tmp_path / "rock.tif", ROCK, crs, transform)
    rock = '[factors]\nrock = { path = "rock.tif", kind = "categorical" }'
    stack = FactorStack(load_layers(read_study(write_dem_study(tmp_path, dem_with_voids, crs, transform, rock))))
    names = list(stack.factors)
    expected_rasters = stack.read(names)
    with running_on(tile_cells=23):
        for name, image in zip(names, expected_rasters, strict=True):
            np.testing.assert_array_equal(
                stack.read([name])[0][stack.valid_mask], image[stack.valid_mask], err_msg=name
            )


def test_user_factors_keep_values_and_class_table(tmp_path):
    paths = write_factors(write_study(tmp_path, factors={"Slope": RAIN, "../rock": ROCK * 10}), tmp_path / "out")
    assert all(path.parent == tmp_path / "out" for path in paths)
    assert len({path.name.lower() for path in paths}) == len(paths) == 17
    np.testing.assert_array_equal([read_raster(path) for path in paths[-2:]], [RAIN, ROCK * 10])
    assert pd.read_csv(tmp_path / "out" / "classes.csv").query("factor == '../rock'").value.tolist() == [10, 20, 30]


def test_kaghan_fault_distance_matches_shapely(shared, tmp_path):
    (path,) = write_factors(shared / "kaghan" / "study.toml", tmp_path, ["faults"])
    with rasterio.open(path) as file:
        actual, faults = file.read(1), gpd.read_file(shared / "kaghan" / "Confirmed_faults.shp").to_crs(file.crs)
        rows, columns = np.argwhere(np.isfinite(actual))[::401].T
        cells = shapely.points(*file.xy(rows, columns))
    np.testing.assert_allclose(actual[rows, columns], shapely.distance(cells, faults.union_all()), rtol=2e-3, atol=0.01)
