"""Benchmark our implementations against libraries: make libraries [PARTS="cover flow resampling boosting"]

Both sides run on one core, in one process, on the Kaghan valley. Times are CPU time, after numba has compiled.
"""

import sys
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import geopandas as gpd
import lightgbm
import numpy as np
import pyflwdir
import rasterio
import shapely
from affine import Affine
from exactextract import exact_extract
from exactextract.raster import NumPyRasterSource
from rasterio.features import rasterize
from rasterio.vrt import WarpedVRT
from rasterio.warp import Resampling
from threadpoolctl import threadpool_limits

from landslide_lsm.config.study import Layer
from landslide_lsm.factors.hydrology import (
    D8_COLUMN_OFFSETS,
    D8_ROW_OFFSETS,
    compute_neighbor_distances_m,
    fill_depressions,
    pad_dem,
    route_flow,
)
from landslide_lsm.io.rasters import open_raster
from landslide_lsm.io.resampling import resample_categorical, resample_continuous
from landslide_lsm.metrics import compute_percentile_ranks
from landslide_lsm.models.boosting import TREE_DEPTH, BoostedTrees
from landslide_lsm.pipeline.model_registry import resolve_recipe
from landslide_lsm.raster.breaks import classify_values, compute_quantile_breaks
from landslide_lsm.raster.grid import Grid
from landslide_lsm.runtime import running_on
from landslide_lsm.sampling.sample_set import SampleSet, load_sample_set
from landslide_lsm.sampling.splits import make_spatial_splits
from landslide_lsm.zoning.units import delineate_slope_units
from landslide_lsm.zoning.zonal_statistics import ZONE_COLUMN_COUNT, compute_polygon_statistics

KAGHAN = Path(__file__).resolve().parents[2] / "shared" / "data" / "kaghan" / "study.toml"


@cache
def load_kaghan() -> SampleSet:
    return load_sample_set(KAGHAN)


def measure_call(function: Callable[..., Any], *arguments: object, repeat_count: int = 2) -> tuple[Any, float]:
    """Return the result of `function` and its minimum CPU time. Calls after the first exclude JIT compilation."""
    seconds = []
    for _ in range(repeat_count):
        start_s = time.process_time()
        result = function(*arguments)
        seconds.append(time.process_time() - start_s)
    return result, min(seconds)


def format_row(work: str, library: str, our_seconds: float, their_seconds: float, agreement: str) -> list[str]:
    times = [f"{our_seconds:.2f} s", f"{their_seconds:.2f} s", f"{their_seconds / our_seconds:.1f}x"]
    return [work, library, *times, agreement]


def mirror_raster(image: np.ndarray, grid: Grid, times: int) -> tuple[np.ndarray, Grid]:
    """Return `image` mirrored to `times` its height and width, and its grid."""
    larger = np.pad(image, [(0, (times - 1) * size) for size in image.shape], mode="symmetric")
    return larger, Grid(grid.crs, grid.transform, larger.shape)


def count_zone_fractions(shapes: np.ndarray, grid: Grid, zones: np.ndarray) -> np.ndarray:
    """Return the fraction of each geometry's cells in each zone."""
    shape_indices = rasterize(zip(shapes, range(len(shapes)), strict=True), grid.shape, -1, transform=grid.transform)
    counts = np.zeros((len(shapes), ZONE_COLUMN_COUNT))
    np.add.at(counts, (shape_indices[shape_indices >= 0], zones[shape_indices >= 0]), 1)
    return counts / counts.sum(axis=1, keepdims=True)


def benchmark_cover() -> Iterator[list[str]]:
    stack = load_kaghan().stack
    grid = stack.grid
    (slope,) = stack.read(["slope"])
    zones = np.uint8((classify_values(slope, compute_quantile_breaks(slope)) + 1) * stack.valid_mask)
    raster = NumPyRasterSource(zones, *grid.bounds, srs_wkt=grid.crs.to_wkt())
    rng = np.random.default_rng(0)
    centers = shapely.points(*grid.get_cell_centers(rng.choice(np.flatnonzero(stack.valid_mask), 20_000)))
    octagons = shapely.buffer(centers, rng.uniform(5, 80, 20_000), quad_segs=2)
    parcels = shapely.intersection(octagons, shapely.box(*grid.bounds))
    units = delineate_slope_units(stack.layers.elevation, grid, np.asarray(stack.valid_mask)).geometry.to_numpy()
    for name, shapes in {"slope units": units, "simulated parcels": parcels}.items():
        (areas, _, _), our_seconds = measure_call(compute_polygon_statistics, shapes, grid, zones)
        frame = gpd.GeoDataFrame(geometry=shapes, crs=grid.crs)
        features, their_seconds = measure_call(exact_extract, raster, frame, ["unique", "frac"])
        fractions = np.zeros((len(shapes), ZONE_COLUMN_COUNT))
        for feature_fractions, feature in zip(fractions, features, strict=True):
            feature_fractions[feature["properties"]["unique"]] = feature["properties"]["frac"]
        our_result = areas / areas.sum(axis=1, keepdims=True)
        agreement = f"shares within {abs(our_result - fractions).max():.0e}"
        if shapes is units:  # their boundaries follow cell edges, so a cell count is an exact reference
            counted_fractions = count_zone_fractions(shapes, grid, zones)
            agreement += f"; ours within {abs(our_result - counted_fractions).max():.0e} of a count of cells"
        work = f"Zones of {len(shapes):,} {name}"
        yield format_row(work, "exactextract", our_seconds, their_seconds, agreement)


def benchmark_flow() -> Iterator[list[str]]:
    elevation = np.asarray(load_kaghan().stack.layers.elevation)
    grid = load_kaghan().stack.grid
    valid = np.isfinite(elevation)

    def route_with_pyflwdir() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        filled, direction = pyflwdir.dem.fill_depressions(np.where(valid, elevation, -9999), nodata=-9999)
        routed = pyflwdir.from_array(direction, "d8", check_ftype=False, transform=grid.transform)
        return filled, direction, routed.upstream_area("m2")

    our_result, our_seconds = measure_call(route_flow, elevation, grid)
    (their_surface, their_direction, their_area_m2), their_seconds = measure_call(route_with_pyflwdir)
    surface = pad_dem(elevation)
    fill_depressions(surface, compute_neighbor_distances_m(grid))
    same_fill = np.mean(surface[1:-1, 1:-1][valid] == their_surface[valid])
    same_direction = np.mean(our_result.direction[valid] == their_direction[valid])
    neighbors = np.array(
        [np.roll(surface, (-i, -j), (0, 1))[1:-1, 1:-1] for i, j in zip(D8_ROW_OFFSETS, D8_COLUMN_OFFSETS, strict=True)]
    )
    codes = 2 ** np.arange(8)[:, None, None]
    to_lowest = ((their_direction == codes) & (neighbors == np.fmin.reduce(neighbors))).any(axis=0)[valid].mean()
    basin_area_ratio = np.nanmax(our_result.area_m2) / their_area_m2.max()
    agreement = (
        f"the same fill in {same_fill:.1%} of cells and direction in {same_direction:.0%}; theirs leads to the lowest "
        f"neighbour in {to_lowest:.0%}, ours to the steepest; ratio of the largest basins {basin_area_ratio:.3f}"
    )
    yield format_row(f"Flow routing, {valid.sum():,} cells", "pyflwdir", our_seconds, their_seconds, agreement)


def resample_with_warped_vrt(path: Path, grid: Grid, method: Resampling) -> np.ndarray:
    height, width = grid.shape
    target = {"crs": grid.crs.to_wkt(), "transform": grid.transform, "height": height, "width": width}
    with rasterio.open(path) as file, WarpedVRT(file, resampling=method, **target) as warped:
        return warped.read(1)


def resample_with_lsm(path: Path, grid: Grid, as_classes: bool) -> np.ndarray:
    raster = open_raster(Layer(path=path))
    if not as_classes:
        return np.asarray(resample_continuous(raster, grid))
    distinct, codes = resample_categorical(raster, grid, lambda values: True)
    return np.append(distinct, np.nan).take(codes, mode="clip")


def benchmark_resampling() -> Iterator[list[str]]:
    stack = load_kaghan().stack
    elevation, grid = mirror_raster(np.asarray(stack.layers.elevation), stack.grid, 3)
    geology, _ = mirror_raster(np.nan_to_num(stack.read(["geology"])[0], nan=-1) + 1, stack.grid, 3)
    shifted = Grid(grid.crs, grid.transform @ Affine.translation(0.3, 0.3), grid.shape)
    coarser = Grid(grid.crs, grid.transform @ Affine.scale(3), stack.grid.shape)
    cases = [
        ("numbers on the same grid", elevation, np.nan, grid, Resampling.bilinear),
        ("numbers, bilinear", elevation, np.nan, shifted, Resampling.bilinear),
        ("numbers, mean of 3 x 3", elevation, np.nan, coarser, Resampling.average),
        ("8-bit classes, majority of 3 x 3", geology.astype(np.uint8), 0, coarser, Resampling.mode),
        ("16-bit classes, majority of 3 x 3", geology.astype(np.uint16), 0, coarser, Resampling.mode),
    ]
    with TemporaryDirectory() as directory:
        path = Path(directory, "layer.tif")
        for name, image, nodata, target, method in cases:
            profile = {"crs": grid.crs.to_wkt(), "transform": grid.transform, "dtype": image.dtype, "nodata": nodata}
            with rasterio.open(path, "w", "GTiff", image.shape[1], image.shape[0], 1, tiled=True, **profile) as file:
                file.write(image, 1)
            our_result, our_seconds = measure_call(resample_with_lsm, path, target, method == Resampling.mode)
            peer_result, their_seconds = measure_call(resample_with_warped_vrt, path, target, method)
            agreement_fraction = np.isclose(
                our_result, np.where(peer_result == nodata, np.nan, peer_result), rtol=1e-6, equal_nan=True
            ).mean()
            work = f"Resampling {image.size / 1e6:.0f} million cells: {name}"
            yield format_row(
                work, "WarpedVRT", our_seconds, their_seconds, f"the same in {agreement_fraction:.2%} of cells"
            )


def benchmark_boosting() -> Iterator[list[str]]:
    """Compare with LightGBM on the default model's factors and samples, in each spatial fold."""
    recipe = resolve_recipe("ensemble")
    trees = BoostedTrees()
    matched_parameters = {"n_estimators": trees.trees, "learning_rate": trees.learning_rate, "max_depth": TREE_DEPTH}
    settings = {
        "its defaults": {},
        "as many trees, as deep": matched_parameters | {"colsample_bytree": 0.25, "extra_trees": True},
    }
    ranks, fit_seconds, score_seconds = ({name: [] for name in ("ours", *settings)} for _ in range(3))
    for train, test in make_spatial_splits(load_kaghan()):
        names = recipe.factors(train)
        factors = [train.stack.factors[name] for name in names]
        samples = recipe.sampler(train, names, np.random.default_rng(0))
        table = train.get_values(names, samples.cells), samples.labels, samples.weights
        positives, background = (test.get_values(names, cells) for cells in (test.landslides.cell, test.background))
        classes = [j for j, factor in enumerate(factors) if factor.kind == "categorical"]
        for name in ranks:
            if name == "ours":
                model, seconds = measure_call(BoostedTrees(factors).fit, *table)
                score = model.decision_function
            else:
                peer = lightgbm.LGBMClassifier(n_jobs=1, verbose=-1, random_state=0, **settings[name])
                model, seconds = measure_call(partial(peer.fit, categorical_feature=classes), *table, repeat_count=1)
                score = partial(model.booster_.predict, raw_score=True, num_threads=1)
            fit_seconds[name].append(seconds)
            scores, seconds = measure_call(score, background)
            score_seconds[name].append(seconds)
            ranks[name] += list(compute_percentile_ranks(score(positives), scores))
    for name in settings:
        aucs = f"held-out AUC {np.mean(ranks['ours']):.3f}, theirs {np.mean(ranks[name]):.3f}"
        yield format_row(
            "Boosted trees: fitting", f"LightGBM, {name}", sum(fit_seconds["ours"]), sum(fit_seconds[name]), aucs
        )
        yield format_row(
            "Boosted trees: scoring", f"LightGBM, {name}", sum(score_seconds["ours"]), sum(score_seconds[name]), ""
        )


if __name__ == "__main__":
    if not KAGHAN.is_file():
        sys.exit("This needs Kaghan in ../shared.")
    parts = {
        part.__name__.removeprefix("benchmark_"): part
        for part in (benchmark_cover, benchmark_flow, benchmark_resampling, benchmark_boosting)
    }
    print("| Work | Library | Ours | Theirs | Ratio | Agreement |\n|---|---|--:|--:|--:|---|")
    with running_on(workers=1), threadpool_limits(1):
        for name in sys.argv[1:] or parts:
            for cells in parts[name]():
                print("|", " | ".join(cells), "|", flush=True)
