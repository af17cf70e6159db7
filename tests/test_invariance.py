"""Seeded property tests: the map is invariant to tile size, worker count, row order and file format."""

import geopandas as gpd
import numpy as np
import pytest
import rasterio.shutil
from studies import HILLS, limit_epochs, simulate_field, write_study

from landslide_lsm import map_study, running_on, write_example


def run_quick_map(study, output_directory, model="ensemble", seed=0, **settings):
    with running_on(**settings):
        return map_study(study, output_directory, model, quick=True, seed=seed)


@pytest.mark.parametrize("seed", range(3))
def test_default_model_tile_size_and_worker_invariance(tmp_path, seed):
    rng = np.random.default_rng(seed)
    study = write_example(tmp_path, *map(int, rng.integers(60, 110, 2)), seed=seed)
    untiled = run_quick_map(study, tmp_path / "a", workers=1)
    tiled = run_quick_map(study, tmp_path / "b", tile_cells=int(rng.integers(17, 60)), workers=int(rng.integers(2, 5)))
    np.testing.assert_array_equal(tiled.susceptibility, untiled.susceptibility)
    np.testing.assert_array_equal(tiled.zones, untiled.zones)


@pytest.mark.parametrize("model", ["logistic", "svm", "forest", "weights-of-evidence", "dnn-i-lr", "dadrcnn"])
def test_tile_size_invariance(tmp_path, model):
    study, model = write_study(tmp_path), limit_epochs(model, 1)
    untiled, tiled = (
        run_quick_map(study, tmp_path / "a", model, workers=1),
        run_quick_map(study, tmp_path / "b", model, tile_cells=23, workers=3),
    )
    np.testing.assert_allclose(tiled.susceptibility, untiled.susceptibility, atol=1e-4)


def test_scores_are_stable_across_seeds(tmp_path):
    study = write_study(tmp_path)
    first, second = (run_quick_map(study, tmp_path / "out", seed=seed).susceptibility.ravel() for seed in (1, 2))
    assert 0.9 < np.corrcoef(first, second)[0, 1] < 0.99999


@pytest.mark.parametrize(
    ("seed", "vector_extension", "driver", "raster_extension"),
    [
        (0, "shp", "HFA", "img"),
        (1, "geojson", "ENVI", "bil"),
        (2, "csv", "SAGA", "sdat"),
        (3, "xlsx", "AAIGrid", "asc"),
    ],
)
def test_row_order_and_file_format_invariance(tmp_path, seed, vector_extension, driver, raster_extension):
    study = write_study(tmp_path, extra='crs = "EPSG:32643"')
    expected = run_quick_map(study, tmp_path / "a")
    shuffled = gpd.read_file(tmp_path / "slides.gpkg").sample(frac=1, random_state=seed)
    table, path = shuffled.get_coordinates(), tmp_path / f"slides.{vector_extension}"
    if vector_extension in ("csv", "xlsx"):
        (table.to_csv if vector_extension == "csv" else table.to_excel)(path, index=False)
    else:
        shuffled.to_crs(4326).to_file(path, index=False)
    for tif in tmp_path.glob("*.tif"):
        rasterio.shutil.copy(tif, tif.with_suffix(f".{raster_extension}"), driver=driver)
    study.write_text(study.read_text().replace(".gpkg", f".{vector_extension}").replace(".tif", f".{raster_extension}"))
    np.testing.assert_array_equal(run_quick_map(study, tmp_path / "b").susceptibility, expected.susceptibility)


def test_large_map_tile_size_and_worker_invariance(tmp_path, monkeypatch):
    """A large map's uncertainty is computed in blocks, which tile boundaries must not split."""
    monkeypatch.setattr("landslide_lsm.inference.applicability.MAX_UNSAMPLED_CELL_COUNT", 1000)
    monkeypatch.setattr("landslide_lsm.inference.applicability.SUBSAMPLED_CELL_COUNT", 200)
    monkeypatch.setattr("landslide_lsm.zoning.zones.MAX_FOLD_MAP_CELL_COUNT", 500)
    study = write_study(tmp_path, dem=np.where(simulate_field(7) < -1, np.nan, HILLS))
    untiled = map_study(study, tmp_path / "a", report=False)
    with running_on(tile_cells=17, workers=3):
        tiled = map_study(study, tmp_path / "b", report=False)
    assert len(np.unique(untiled.images["uncertainty"])) < 200
    for name, image in untiled.images.items():
        np.testing.assert_array_equal(tiled.images[name], image, err_msg=name)
    assert tiled.metrics == untiled.metrics
    assert (tmp_path / "a/fold_maps.npy").read_bytes() == (tmp_path / "b/fold_maps.npy").read_bytes()
