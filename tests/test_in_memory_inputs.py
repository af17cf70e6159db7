"""In-memory studies give the same map as file-based studies, and their results are self-contained."""

import subprocess
import sys

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
import rioxarray
from studies import read_raster, write_study

import landslide_lsm as lsm
from landslide_lsm.data.layers import load_layers


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    return write_study(tmp_path_factory.mktemp("files")).parent


@pytest.fixture(scope="module")
def study_arguments(study_directory):
    dem, rain, rock = (
        rioxarray.open_rasterio(study_directory / f"{name}.tif").load() for name in ("dem", "factor_0", "factor_1")
    )
    return {
        "dem": dem,
        "inventory": gpd.read_file(study_directory / "slides.gpkg"),
        "factors": {"rain": rain, "rock": rock},
    }


def run_quick_map(study):
    return lsm.map_study(study, model="logistic", quick=True)


@pytest.fixture(scope="module")
def file_result(study_directory):
    return run_quick_map(study_directory)


CHANGES = {
    "as opened": lambda study_arguments, study_directory: {},
    "paths": lambda study_arguments, study_directory: {
        "dem": study_directory / "dem.tif",
        "inventory": str(study_directory / "slides.gpkg"),
    },
    "transposed": lambda study_arguments, study_directory: {"dem": study_arguments["dem"].squeeze().T},
    "south up": lambda study_arguments, study_directory: {"dem": study_arguments["dem"].sortby("y")},
    "scaled": lambda study_arguments, study_directory: {
        "dem": (study_arguments["dem"] * 2).assign_attrs(scale_factor=0.5)
    },
    "a Dataset": lambda study_arguments, study_directory: {
        "factors": study_arguments["factors"]["rain"].to_dataset(name="rain").assign(study_arguments["factors"])
    },
    "a column called fid": lambda study_arguments, study_directory: {
        "inventory": study_arguments["inventory"].assign(fid="same").to_crs(4326)
    },
    "a GeoSeries": lambda study_arguments, study_directory: {"inventory": study_arguments["inventory"].geometry},
    "a table": lambda study_arguments, study_directory: {
        "inventory": {"data": study_arguments["inventory"].get_coordinates(), "crs": 32643}
    },
}


@pytest.mark.parametrize("change", CHANGES)
def test_arrays_and_files_give_the_same_map(study_arguments, study_directory, file_result, change):
    result = run_quick_map(lsm.Study(**study_arguments | CHANGES[change](study_arguments, study_directory)))
    np.testing.assert_array_equal(result.susceptibility, file_result.susceptibility)
    assert result.grid.transform == file_result.grid.transform


def test_sliced_array_keeps_georeference_and_nodata(study_arguments):
    dem = study_arguments["dem"][0, 10::2, 4::2]
    layers = load_layers(lsm.Study(dem=dem.where(dem > 950, -5).rio.write_nodata(-5)))
    assert layers.grid.transform @ (0.5, 0.5) == (dem.x[0], dem.y[0])
    assert layers.grid.transform.a == 60
    np.testing.assert_array_equal(layers.valid_mask, dem > 950)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda dem: {"dem": dem.to_numpy()}, "cannot be made of this ndarray"),
        (lambda dem: {"dem": dem.drop_vars("spatial_ref")}, "coordinate system"),
        (lambda dem: {"dem": dem.drop_vars(["x", "y", "spatial_ref"])}, "no coordinates"),
        (lambda dem: {"dem": dem.isel(x=[0, 1, 5, 6])}, "not evenly spaced"),
        (lambda dem: {"dem": dem.isel(band=[0, 0])}, "several layers along band"),
        (lambda dem: {"factors": [dem]}, "no names"),
        (lambda dem: {"inventroy": "slides.gpkg"}, "Did you mean 'inventory'"),
        (lambda dem: {"dem": {"data": dem, "kind": "numeric"}}, "'kind' is not a key of dem"),
    ],
)
def test_invalid_array_is_rejected(study_arguments, change, message):
    with pytest.raises(lsm.InputError, match=message):
        run_quick_map(lsm.Study(**study_arguments | change(study_arguments["dem"])))


def test_result_is_usable_after_its_process_exits(study_directory, tmp_path):
    code = f"""
import geopandas, rioxarray, landslide_lsm as lsm
slides = geopandas.read_file({str(study_directory / "slides.gpkg")!r})
dem = rioxarray.open_rasterio({str(study_directory / "dem.tif")!r})
study = lsm.Study(dem=dem, inventory=slides, exposure={{"huts": slides}})
lsm.map_study(study, "result", "logistic", quick=True)
print(study.path.parent.name)
"""
    scratch_name = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).strip()
    result = tmp_path / "result"
    assert scratch_name not in (result / "run.json").read_text("utf-8")
    before = pd.read_csv(result / "exposure.csv")
    np.testing.assert_allclose(lsm.rezone(result, "quantiles").area_share, 0.2, atol=0.01)
    assert not pd.read_csv(result / "exposure.csv").equals(before)
    scores = read_raster(result / "susceptibility.tif")
    assert lsm.explain(result, "400315,3799985")[0]["score"] == pytest.approx(scores[0, 10], abs=1e-4)
    second_result = lsm.map_study(result / "inputs", result, "logistic", quick=True)
    np.testing.assert_array_equal(second_result.susceptibility, scores)
    assert lsm.read_study(result / "inputs").dem.path.exists()


def test_dataset_has_every_raster_with_its_georeference(study_arguments):
    result = lsm.map_study(lsm.Study(**study_arguments), model="logistic", report=False)
    dataset = result.to_xarray()
    assert set(dataset.data_vars) == {path.stem for path in result.folder.glob("*.tif")} > {"zones", "uncertainty"}
    np.testing.assert_array_equal(dataset.x, study_arguments["dem"].x)
    np.testing.assert_array_equal(dataset.y, study_arguments["dem"].y)
    for name, image in dataset.items():
        with rasterio.open(result.folder / f"{name}.tif") as file:
            np.testing.assert_array_equal(image, file.read(1))
            np.testing.assert_equal(image.rio.nodata, file.nodata)
            assert (image.rio.crs, image.rio.transform()) == (file.crs, file.transform)


def test_mapping_does_not_load_xarray():
    code = "import sys, landslide_lsm as lsm; lsm.map_study, lsm.Study, lsm.compare; print(*sys.modules)"
    assert "xarray" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
