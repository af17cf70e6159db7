"""Memory is bounded by the tile size: no raster is fully loaded, reads are minimal, and limits are reported."""

import gc
import os
import subprocess
import sys
import time

import geopandas as gpd
import numpy as np
import pytest
import rasterio
import shapely
from affine import Affine
from commands import LSM
from pyproj import CRS as Projection
from studies import (
    CRS,
    HILLS,
    PRONE,
    RAIN,
    ROCK,
    SHAPE,
    TRANSFORM,
    build_points,
    read_raster,
    sample_weighted_cells,
    save_raster,
    write_study,
)

from landslide_lsm import InputError, check_study, explain, map_study, predict, rezone, running_on, write_factors
from landslide_lsm.config.study import read_study
from landslide_lsm.data.inventory import read_inventory
from landslide_lsm.data.layers import load_layers
from landslide_lsm.io.rasters import Band
from landslide_lsm.raster.grid import Grid
from landslide_lsm.raster.lazy_raster import LazyRaster
from landslide_lsm.sampling.sample_set import load_sample_set
from landslide_lsm.zoning.zonal_statistics import compute_lengths_by_zone_m, compute_polygon_statistics

LARGE_SHAPE = 2100, 4400


def write_sparse_raster(path, values, corners, shape=LARGE_SHAPE):
    """A large raster with no data but for a copy of some values at each corner."""
    profile = {"height": shape[0], "width": shape[1], "count": 1, "dtype": "float32", "nodata": np.nan}
    with rasterio.open(path, "w", crs=CRS, transform=TRANSFORM, tiled=True, sparse_ok=True, **profile) as file:
        for top, left in corners:
            file.write(np.float32(values), 1, window=((top, top + SHAPE[0]), (left, left + SHAPE[1])))


def build_cell_box(top, left, rows, columns):
    (west, north), (east, south) = TRANSFORM @ (left, top), TRANSFORM @ (left + columns, top + rows)
    return shapely.box(west, south, east, north)


@pytest.fixture
def sparse_study(tmp_path):
    """Two distant copies of the small study. The second crosses block, chunk and window boundaries."""
    corners = [(0, 0), (2020, 4060)]
    for name, values in {"dem": HILLS, "rain": RAIN, "rock": ROCK}.items():
        write_sparse_raster(tmp_path / f"{name}.tif", values, corners)
    rows, columns = np.divmod(sample_weighted_cells(PRONE, 120), SHAPE[1])
    cells = np.concatenate([(rows + top) * LARGE_SHAPE[1] + columns + left for top, left in corners])
    build_points(cells, LARGE_SHAPE).to_file(tmp_path / "slides.gpkg")
    gpd.GeoSeries([build_cell_box(*corner, *SHAPE) for corner in corners], crs=CRS).to_file(tmp_path / "units.gpkg")
    lines = ['dem = "dem.tif"', 'inventory = "slides.gpkg"', 'units = "units.gpkg"', 'area = "units.gpkg"']
    lines += ["[factors]", 'rain = "rain.tif"', 'rock = "rock.tif"', "[exposure]", 'land = "units.gpkg"']
    (tmp_path / "study.toml").write_text("\n".join([*lines, 'people = "rock.tif"']))
    return tmp_path / "study.toml"


def test_no_command_loads_a_full_raster(sparse_study, tmp_path, monkeypatch):
    sizes = []
    original_getitem = LazyRaster.__getitem__

    def record_window_size(image, window):
        sizes.append(np.size(values := original_getitem(image, window)))
        return values

    monkeypatch.setattr(LazyRaster, "__getitem__", record_window_size)
    monkeypatch.setattr("landslide_lsm.pipeline.result.MAX_IN_MEMORY_CELLS", 0)
    location = "{},{}".format(*TRANSFORM @ (4096.5, 2048.5))
    assert not check_study(sparse_study).problems
    result = map_study(sparse_study, tmp_path / "map", report=False)
    second_result = predict(tmp_path / "map", sparse_study, tmp_path / "again", quick=True)
    write_factors(sparse_study, tmp_path / "factors", ["slope", "rock"])
    assert explain(tmp_path / "map", [location])[0]["score"] == result.susceptibility[2048, 4096]
    rezone(tmp_path / "map", "quantiles")
    assert 1e6 < max(sizes) < LARGE_SHAPE[0] * LARGE_SHAPE[1] / 4

    # The two copies have identical terrain but different tile boundaries.
    np.testing.assert_array_equal(result.susceptibility[2020:2080, 4060:4130], result.susceptibility[:60, :70])
    np.testing.assert_array_equal(second_result.susceptibility, result.susceptibility)
    units = gpd.read_file(tmp_path / "map/units.gpkg")
    np.testing.assert_allclose(units.mean_score, np.nanmean(result.susceptibility), rtol=1e-5)


def test_large_result_reads_lazily_and_detects_replaced_files(tmp_path, monkeypatch):
    study = write_study(tmp_path)
    small = map_study(study, tmp_path / "out", "logistic", quick=True)
    monkeypatch.setattr("landslide_lsm.pipeline.result.MAX_IN_MEMORY_CELLS", 0)
    large = map_study(study, tmp_path / "out", "logistic", quick=True)
    np.testing.assert_array_equal(large.susceptibility, small.susceptibility)
    map_study(study, tmp_path / "out", "logistic", quick=True, seed=1)
    assert not np.array_equal(large.susceptibility, read_raster(tmp_path / "out/susceptibility.tif"))
    assert not np.array_equal(small.zones, read_raster(tmp_path / "out/zones.tif"))
    with pytest.raises(InputError, match="was removed or modified"):
        large.zones.any()


def test_only_windows_in_the_area_are_read(sparse_study, tmp_path, monkeypatch):
    gpd.GeoSeries([build_cell_box(0, 0, *SHAPE)], crs=CRS).to_file(tmp_path / "units.gpkg")
    cells = []
    read_band = Band.read

    def count_cells_read(band, file, window):
        values = read_band(band, file, window)
        cells.append(values.size * band.dataset_name.endswith("rain.tif"))
        return values

    monkeypatch.setattr(Band, "read", count_cells_read)
    sparse_study.write_text(sparse_study.read_text().replace('"rain.tif"', '{ path = "rain.tif", kind = "numeric" }'))
    np.testing.assert_array_equal(load_layers(read_study(sparse_study)).factors["rain"].values[:60, :70], RAIN)
    assert 0 < sum(cells) < LARGE_SHAPE[0] * LARGE_SHAPE[1] / 2  # one window, and the sampled blocks


def write_constant_vrt(path, size, cell_m):
    """A virtual raster that is 5 everywhere."""
    transform = ", ".join(map(str, Affine(cell_m, 0, TRANSFORM.c, 0, -cell_m, TRANSFORM.f).to_gdal()))
    path.write_text(
        f'<VRTDataset rasterXSize="{size}" rasterYSize="{size}"><SRS>{CRS}</SRS><GeoTransform>{transform}'
        '</GeoTransform><VRTRasterBand dataType="Float32" band="1"><Offset>5</Offset></VRTRasterBand></VRTDataset>'
    )


@pytest.mark.parametrize(("cell_m", "is_rejected"), [(0.007, True), (30, False)])
def test_oversized_factor_is_rejected_only_if_its_cells_are_needed(tmp_path, cell_m, is_rejected):
    study = write_study(tmp_path)
    write_constant_vrt(tmp_path / "vast.vrt", 300_000, cell_m)
    study.write_text(study.read_text() + '\nvast = { path = "vast.vrt", kind = "numeric" }')
    assert ["past the limit of 4,000,000,000" in problem.cause for problem in check_study(study).problems] == [
        True
    ] * is_rejected


@pytest.mark.parametrize(("model", "extra"), [("logistic", ""), ("ensemble", 'units = "slopes"')])
def test_flow_cell_limit_does_not_apply_to_default_model(tmp_path, monkeypatch, model, extra):
    monkeypatch.setattr("landslide_lsm.factors.hydrology.MAX_FLOW_CELLS", 1000)
    with pytest.raises(InputError, match="flow routing is limited to .* the grid has 4,200 cells"):
        map_study(write_study(tmp_path, extra=extra), tmp_path / "out", model, quick=True)
    assert np.isfinite(map_study(write_study(tmp_path), tmp_path / "out", quick=True).susceptibility).all()


def test_large_outlines_are_subsampled_and_excluded_from_background(tmp_path):
    """Twenty outlines that overlap cover 3 million cells between them."""
    save_raster(tmp_path / "dem.tif", np.float32(2000 - np.add(*np.indices((800, 800)))))
    outlines = [build_cell_box(3 * k, 5 * k, 400, 380) for k in range(20)]
    (tmp_path / "study.toml").write_text('dem = "dem.tif"\ninventory = "slides.gpkg"')
    gpd.GeoSeries([*outlines, *(build_cell_box(700, 9 * k, 2, 2) for k in range(60))], crs=CRS).to_file(
        tmp_path / "slides.gpkg"
    )
    sample_set = load_sample_set(tmp_path / "study.toml")
    assert (
        len(read_inventory(sample_set.stack.layers.study.inventory, sample_set.stack.layers).landslide_cells) < 600_000
    )
    union = shapely.union_all(gpd.read_file(tmp_path / "slides.gpkg").geometry)
    covered = shapely.contains_xy(union, *sample_set.stack.grid.get_cell_centers(sample_set.reference_cells))
    np.testing.assert_array_equal(sample_set.background, sample_set.reference_cells[~covered])


@pytest.mark.parametrize("seed", range(3))
def test_overlay_window_size_invariance(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    grid = Grid(Projection(CRS), TRANSFORM, SHAPE)
    corners = np.stack(TRANSFORM @ tuple(rng.integers(-10, 150, (2, 30, 5)) / 2), axis=-1)
    polygons, lines = shapely.make_valid(shapely.polygons(corners)), shapely.linestrings(corners)
    scores = rng.random(SHAPE)

    def compute_overlays():
        return [*compute_polygon_statistics(polygons, grid, ROCK, scores), compute_lengths_by_zone_m(lines, grid, ROCK)]

    single_window_results = compute_overlays()
    monkeypatch.setattr("landslide_lsm.zoning.zonal_statistics.ZONAL_WINDOW_SIZE", int(rng.integers(3, 20)))
    for actual, expected in zip(compute_overlays(), single_window_results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_scratch_files_use_configured_directory_and_are_deleted(tmp_path):
    study = write_study(tmp_path)
    (tmp_path / "fast disk").mkdir()
    for scratch_directory, expected in [(None, "out"), (tmp_path / "fast disk", "fast disk")]:
        scratch_files = set()
        with running_on(
            scratch=scratch_directory,
            progress=lambda *_, scratch_files=scratch_files: scratch_files.update(tmp_path.rglob("*.cells")),
        ):
            result = map_study(study, tmp_path / "out", quick=True)
        assert {path.parent.parent for path in scratch_files} == {tmp_path / expected}
        gc.collect()
        assert not list(tmp_path.rglob("*.cells"))
        assert result.susceptibility.shape == SHAPE
    with pytest.raises(InputError, match="does not exist"), running_on(scratch=tmp_path / "absent"):
        pass


KILLED_WHILE_WRITING = """
import os, sys, landslide_lsm as lsm
with lsm.running_on(progress=lambda stage, *_: stage == "Compressing susceptibility.tif" and os._exit(9)):
    lsm.map_study(*sys.argv[1:], quick=True, seed=1)
"""


def test_killed_run_preserves_result_and_next_run_cleans_up(tmp_path):
    study = write_study(tmp_path)
    output_directory = map_study(study, tmp_path / "out", quick=True).folder
    earlier_files = {path: path.read_bytes() for path in output_directory.rglob("*") if path.is_file()}
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, study, output_directory]).returncode == 9
    assert all(path.read_bytes() == data for path, data in earlier_files.items())
    assert list(output_directory.rglob("*.cells"))
    map_study(study, output_directory, quick=True)
    assert {path for path in output_directory.rglob("*") if path.is_file()} == set(earlier_files)


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_sigterm_deletes_scratch_files(sparse_study, tmp_path):
    (scratch_directory := tmp_path / "scratch").mkdir()
    command = [LSM, "check", sparse_study]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(scratch_directory)}) as process:
        while len(list(scratch_directory.rglob("*.cells"))) < 3 and process.poll() is None:
            time.sleep(0.01)
        process.terminate()
    assert process.returncode == 143
    assert not list(scratch_directory.iterdir())
