"""Flow routing against independent reference implementations."""

import numpy as np
import pytest
import rasterio
from affine import Affine
from pyproj import CRS
from scipy import ndimage, sparse
from scipy.sparse.linalg import spsolve

from landslide_lsm.factors.hydrology import compute_neighbor_distances_m, fill_depressions, pad_dem, route_flow
from landslide_lsm.raster.grid import Grid
from landslide_lsm.runtime import running_on

STEPS = {1: (0, 1), 2: (1, 1), 4: (1, 0), 8: (1, -1), 16: (0, -1), 32: (-1, -1), 64: (-1, 0), 128: (-1, 1)}


def build_high_latitude_grid(shape):
    return Grid(CRS(4326), Affine(0.001, 0, 10, 0, -0.001, 60), shape)


def fill_depressions_iteratively(elevation):
    """Fill depressions by Planchon-Darboux: start at infinity, and lower each cell until convergence."""
    missing = np.isnan(elevation)
    terrain, water_level = np.where(missing, -np.inf, elevation), np.where(missing, -np.inf, np.inf)
    while True:
        next_level = np.maximum(terrain, ndimage.minimum_filter(water_level, 3, mode="constant", cval=-np.inf))
        if np.array_equal(next_level, water_level):
            return np.where(missing, np.nan, water_level)
        water_level = next_level


def assert_flow_matches_reference(elevation, grid):
    rows, columns = elevation.shape
    filled, surface = fill_depressions_iteratively(elevation), pad_dem(elevation)
    fill_depressions(surface, compute_neighbor_distances_m(grid))
    np.testing.assert_array_equal(surface[1:-1, 1:-1], filled)

    flow, valid = route_flow(elevation, grid), ~np.isnan(elevation)
    height, width = (size[:, None] for size in grid.cell_size_m)
    padded = np.pad(filled, 1, constant_values=np.nan)
    gradients = {
        code: (filled - padded[1 + i : 1 + i + rows, 1 + j : 1 + j + columns]) / np.hypot(i * height, j * width)
        for code, (i, j) in STEPS.items()
    }
    steepest = np.fmax.reduce([*gradients.values(), np.zeros(grid.shape)])
    assert set(np.unique(flow.direction)) <= {0, *STEPS}
    for code, gradient in gradients.items():
        np.testing.assert_allclose(gradient[flow.direction == code], steepest[flow.direction == code], rtol=1e-6)
    is_nodata_neighbor = ~ndimage.minimum_filter(valid, 3, mode="constant")
    np.testing.assert_array_equal(flow.direction == 0, is_nodata_neighbor & (steepest == 0))

    # Upstream area is the cell's area plus its donors': a linear system, singular if the flow has a cycle.
    donors = [np.flatnonzero(flow.direction == code) for code in STEPS]
    receivers = [cells + i * columns + j for cells, (i, j) in zip(donors, STEPS.values(), strict=True)]
    edges = np.concatenate(receivers), np.concatenate(donors)
    inflow = sparse.csc_array((np.ones(len(edges[0])), edges), shape=(valid.size, valid.size))
    cell_area_m2 = valid * height * width
    area = spsolve(sparse.eye_array(valid.size, format="csc") - inflow, cell_area_m2.ravel()).reshape(grid.shape)
    np.testing.assert_allclose(flow.area_m2, np.where(valid, area, np.nan), rtol=1e-5)
    assert np.nansum(flow.area_m2[flow.direction == 0]) == pytest.approx(cell_area_m2.sum(), rel=1e-5)


@pytest.mark.parametrize("seed", range(40))
def test_flow_on_random_terrain_with_pits_flats_and_nodata(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 60, 2))
    elevation = ndimage.gaussian_filter(rng.normal(0, 20, shape), seed % 4).astype("float32")
    if seed % 3:
        elevation = elevation.round()
    elevation[rng.random(shape) < rng.choice([0, 0.003, 0.3])] = np.nan
    assert_flow_matches_reference(elevation, build_high_latitude_grid(shape))


@pytest.mark.parametrize("height", [0, -30, np.nan])
def test_flow_on_flat_or_nodata_terrain(height):
    assert_flow_matches_reference(np.full((20, 30), height, "float32"), build_high_latitude_grid((20, 30)))


def test_parallel_strips_match_the_reference():
    elevation = np.random.default_rng(0).integers(0, 6, (1100, 12)).astype("float32")
    before = elevation.copy()
    with running_on(workers=2):
        assert_flow_matches_reference(elevation, build_high_latitude_grid(elevation.shape))
    np.testing.assert_array_equal(elevation, before)


def test_flow_on_kaghan_matches_the_reference(shared):
    with rasterio.open(shared / "kaghan" / "AW3D30.tif") as dem:
        elevation = dem.read(1, masked=True).astype("float32").filled(np.nan)[400:750, 100:450]
        assert_flow_matches_reference(elevation, Grid(CRS(dem.crs), dem.transform, elevation.shape))
