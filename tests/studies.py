"""Small simulated studies for tests."""

import json
from dataclasses import replace
from functools import partial

import geopandas as gpd
import numpy as np
import rasterio
from affine import Affine
from scipy.ndimage import gaussian_filter

from landslide_lsm.pipeline.model_registry import resolve_recipe

SHAPE = (60, 70)
CRS = "EPSG:32643"
TRANSFORM = Affine(30, 0, 400_000, 0, -30, 3_800_000)


def simulate_field(seed, smoothness=3, shape=SHAPE):
    """Return Gaussian-filtered noise with a standard deviation of 1."""
    values = gaussian_filter(np.random.default_rng(seed).normal(size=shape), smoothness)
    return np.float32(values / values.std())


def save_raster(path, values, crs=CRS, transform=TRANSFORM, driver="GTiff", **options):
    profile = {"height": values.shape[0], "width": values.shape[1], "count": 1, "dtype": values.dtype}
    with rasterio.open(path, "w", driver=driver, crs=crs, transform=transform, **profile, **options) as file:
        file.write(values, 1)


def read_raster(path):
    with rasterio.open(path) as file:
        return file.read(1)


def build_points(cells, shape=SHAPE, transform=TRANSFORM, crs=CRS, **columns):
    rows, cols = np.divmod(cells, shape[1])
    return gpd.GeoDataFrame(columns, geometry=gpd.points_from_xy(*transform @ (cols + 0.5, rows + 0.5)), crs=crs)


def sample_weighted_cells(density, count, seed=0):
    """Return `count` distinct flat cell indices, sampled with probability proportional to `density`."""
    weights = np.ravel(density).astype(float)
    return np.random.default_rng(seed).choice(weights.size, count, replace=False, p=weights / weights.sum())


HILLS = 1000 + 60 * simulate_field(1)
RAIN = simulate_field(2)
ROCK = np.digitize(simulate_field(3), [-0.5, 0.5]).astype("u1") + 1
PRONE = np.exp(1.5 * RAIN + (ROCK == 2))


def write_study(directory, cells=None, dem=HILLS, factors=None, extra="", **rasters):
    """Write a study and return its path. Landslides depend on rain and rock unless `cells` is given."""
    directory.mkdir(parents=True, exist_ok=True)
    build_points(sample_weighted_cells(PRONE, 120) if cells is None else cells).to_file(directory / "slides.gpkg")
    lines = ['inventory = "slides.gpkg"', extra]
    for key, values in (rasters if dem is None else rasters | {"dem": dem}).items():
        save_raster(directory / f"{key}.tif", values)
        lines.append(f'{key} = "{key}.tif"')
    lines.append("[factors]")
    for number, (name, values) in enumerate(({"rain": RAIN, "rock": ROCK} if factors is None else factors).items()):
        save_raster(directory / f"factor_{number}.tif", values)
        lines.append(f'{json.dumps(name, ensure_ascii=False)} = "factor_{number}.tif"')
    (directory / "study.toml").write_text("\n".join(lines), encoding="utf-8")
    return directory / "study.toml"


def limit_epochs(model_name, max_epochs):
    """Return the recipe of `model_name`, with at most `max_epochs` of training if its estimator has that setting."""
    recipe = resolve_recipe(model_name)
    if "max_epochs" not in recipe.estimator().get_params():
        return recipe
    return replace(recipe, estimator=partial(recipe.estimator, max_epochs=max_epochs))
