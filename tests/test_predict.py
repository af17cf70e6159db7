"""A saved model on a scenario and on another valley, all simulated."""

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
from affine import Affine
from sklearn.metrics import roc_auc_score
from studies import (
    HILLS,
    RAIN,
    ROCK,
    SHAPE,
    TRANSFORM,
    build_points,
    read_raster,
    sample_weighted_cells,
    save_raster,
    simulate_field,
    write_study,
)

from landslide_lsm import InputError, map_study, predict, rezone
from landslide_lsm.models.calibration import compute_relative_density

SHIFTED_TRANSFORM = Affine.translation(50_000, 0) @ TRANSFORM


def compute_landslide_density(dem):
    """Return a landslide density that increases with slope and decreases with elevation."""
    return np.hypot(*np.gradient(dem)) ** 2 * np.exp((dem.mean() - dem) / 50)


def write_valley_study(directory, dem, landslide_count=80):
    directory.mkdir()
    save_raster(directory / "dem.tif", dem, transform=SHIFTED_TRANSFORM)
    cells = sample_weighted_cells(compute_landslide_density(dem), landslide_count, seed=4)
    build_points(cells, transform=SHIFTED_TRANSFORM).to_file(directory / "slides.gpkg")
    (directory / "study.toml").write_text('dem = "dem.tif"\ninventory = "slides.gpkg"')
    return directory, cells


@pytest.fixture(scope="module")
def training_result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    return map_study(
        write_study(directory, sample_weighted_cells(compute_landslide_density(HILLS), 200), factors={}),
        directory / "out",
        quick=True,
    )


@pytest.mark.usefixtures("text_only_pages")
def test_dissimilar_area_is_recentered_rezoned_and_evaluated(training_result, tmp_path):
    study, cells = write_valley_study(tmp_path / "high", 1500 + 60 * simulate_field(8))
    result = predict(training_result.folder, study, tmp_path / "out")
    metrics, page = result.metrics, (result.folder / "report.html").read_text("utf-8")
    assert metrics["centred"]
    assert not metrics["same_ground"]
    assert metrics["independent"]
    assert compute_relative_density(result.susceptibility).mean() == pytest.approx(1, abs=0.01)
    assert (result.zones.flat[cells] <= 2).mean() < 0.3
    assert result.zone_table.area_share.min() > 0.05
    assert "elevation is outside" in " ".join(result.run["notes"])
    assert not read_raster(result.folder / "applicability.tif").any()
    assert page.index("score is centred on this area") < page.index("<img")

    is_landslide = np.isin(np.arange(HILLS.size), cells)
    assert metrics["auc"] == pytest.approx(roc_auc_score(is_landslide, result.susceptibility.ravel()), abs=0.01)
    assert metrics["auc_slope_alone"] > 0.65
    assert rezone(result.folder, "quantiles").known_landslides.sum() == 80
    assert "cover 40% of the" in (result.folder / "report.html").read_text("utf-8")


def test_similar_area_keeps_zone_edges_and_scores_three_landslides(training_result, tmp_path):
    study, _ = write_valley_study(tmp_path / "like", HILLS + np.float32(0.5), landslide_count=3)
    result = predict(training_result.folder, study, tmp_path / "out", quick=True)
    assert not result.metrics["centred"]
    assert result.run["zones"]["edges"] == training_result.run["zones"]["edges"]
    assert result.metrics["landslides"] == 3
    assert not (result.folder / "report.html").exists()
    applicability = read_raster(result.folder / "applicability.tif")
    assert result.metrics["applicability"]["unlike_share"] < 0.05
    assert applicability[20:-20, 20:-20].mean() > 0.95  # cells nearer the edges lie below slopes outside the DEM
    assert not applicability[:3].any()
    assert not applicability[:, -3:].any()


@pytest.mark.usefixtures("text_only_pages")
def test_scenario_keeps_zone_edges_and_is_not_independent(tmp_path):
    training_result = map_study(write_study(tmp_path), tmp_path / "map", quick=True)
    wet_study = write_study(tmp_path / "soaked", factors={"rain": RAIN + 20, "rock": ROCK})
    result = predict(training_result.folder, wet_study, tmp_path / "out")
    assert result.metrics["applicability"]["unlike_share"] == 1
    assert not result.metrics["centred"]
    assert result.run["zones"]["edges"] == training_result.run["zones"]["edges"]
    assert (result.zones >= 4).mean() > 0.9
    assert not result.metrics["independent"]
    assert "That flatters it" in (result.folder / "report.html").read_text("utf-8")


def test_unused_layer_does_not_mask_cells(training_result, tmp_path):
    rain_with_nodata = np.where(np.indices(SHAPE)[0] < 30, np.nan, RAIN)
    result = predict(
        training_result.folder, write_study(tmp_path, factors={"rain": rain_with_nodata}), tmp_path / "out", quick=True
    )
    np.testing.assert_array_equal(result.susceptibility, training_result.susceptibility)


@pytest.mark.usefixtures("text_only_pages")
def test_unusable_inventory_only_skips_evaluation(training_result, tmp_path):
    study, _ = write_valley_study(tmp_path / "like", HILLS)
    gpd.read_file(study / "slides.gpkg").translate(90_000).to_file(study / "slides.gpkg")
    result = predict(training_result.folder, study, tmp_path / "out")
    assert result.metrics["auc"] is None
    assert "was not tested" in result.run["notes"][-1]
    assert "It has not been tested here" in (result.folder / "report.html").read_text("utf-8")


def write_class_names(directory, names):
    categories = "".join(f"<Category>{name}</Category>" for name in names)
    band = f'<PAMRasterBand band="1"><CategoryNames>{categories}</CategoryNames></PAMRasterBand>'
    (directory / "factor_1.tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")


def test_class_code_permutation_invariance(tmp_path):
    study = write_study(tmp_path)
    write_class_names(tmp_path, ["", "granite", "shale", "gneiss"])
    training_result = map_study(study, tmp_path / "map", quick=True)
    other = write_study(tmp_path / "other", factors={"rain": RAIN, "rock": np.uint8([0, 2, 3, 1])[ROCK]})
    write_class_names(other.parent, ["", "Gneiss", "GRANITE", "shale "])
    result = predict(training_result.folder, other, tmp_path / "out", quick=True)
    np.testing.assert_array_equal(result.susceptibility, training_result.susceptibility)
    write_class_names(other.parent, ["", "Gneis", "Granit", "Schiefer"])
    with pytest.raises(InputError, match="none of the classes of 'rock'.*'granite'"):
        predict(training_result.folder, other, tmp_path / "out", quick=True)


def test_class_change_is_local_mapped_and_flagged(tmp_path):
    steep = np.hypot(*np.gradient(HILLS)) > np.median(np.hypot(*np.gradient(HILLS)))
    cover = np.where(steep, np.where(ROCK == 2, 2, 3), 1).astype("u1")  # class 1 occurs only on gentle slopes
    west = np.indices(SHAPE)[1] < 35
    cover[west & (cover == 3)] = 2
    study = write_study(tmp_path, sample_weighted_cells(steep * (1 + 5 * west) + 0.05, 200), factors={"cover": cover})
    training_result = map_study(study, tmp_path / "map", quick=True)
    assert any(name.startswith("cover=") and name.endswith("63x63") for name in training_result.run["factors"])
    cover[20:40, 10:30] = 1
    result = predict(
        training_result.folder, write_study(tmp_path / "paved", factors={"cover": cover}), tmp_path / "out"
    )
    change = read_raster(result.folder / "change.tif")
    np.testing.assert_array_equal(change, result.susceptibility - training_result.susceptibility)
    assert np.count_nonzero(change) == np.count_nonzero(change[19:41, 9:31]) > 100

    zone_decreases = pd.read_csv(result.folder / "change.csv").query("zone_after < zone_before")
    assert zone_decreases.area_km2.sum() == pytest.approx((result.zones < training_result.zones).sum() * 900 / 1e6)
    page = (result.folder / "report.html").read_text("utf-8")
    assert "association, not cause" in page
    assert page.index("hardly ever seen") < page.index("<img")


def test_circular_layer_is_rejected_for_a_numeric_factor(tmp_path):
    study = write_study(tmp_path, factors={"rain": RAIN, "wind": np.float32(20 + 3 * simulate_field(5))})
    training_result = map_study(study, tmp_path / "map", "logistic", quick=True)
    study.write_text(study.read_text().replace('"factor_1.tif"', '{ path = "factor_1.tif", kind = "circular" }'))
    with pytest.raises(InputError, match="took 'wind' as numeric"):
        predict(training_result.folder, study, tmp_path / "out", quick=True)
