"""Zoning polygons and the priority list, against reference overlays of simulated maps."""

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
from pyproj import CRS
from rasterio.features import rasterize
from scipy.special import expit
from studies import TRANSFORM, build_points, read_raster, simulate_field, write_study

from landslide_lsm import check_study, map_study, rezone
from landslide_lsm.raster.grid import Grid
from landslide_lsm.zoning.generalization import build_zoning_polygons
from landslide_lsm.zoning.palette import ZONE_NAMES_BY_COUNT, get_first_high_zone
from landslide_lsm.zoning.zones import ClassifiedRaster

GRID = Grid(CRS(32643), TRANSFORM, (90, 110))


def rasterize_zoning(zoning, grid, values):
    return rasterize(zip(zoning.geometry, values, strict=True), grid.shape, transform=grid.transform, dtype="uint8")


@pytest.mark.parametrize(
    ("zone_count", "min_area_ha", "noise_scale"), [(5, 2, 1), (5, 10, 4), (2, 5, 1), (3, 0.01, 1), (7, 1, 0.3)]
)
def test_polygons_partition_the_map_conservatively(zone_count, min_area_ha, noise_scale):
    scores = expit(2 * simulate_field(zone_count, 4, GRID.shape) + noise_scale * simulate_field(1, 0, GRID.shape) - 2)
    scores[30:40, 50:70] = scores[:8, :20] = np.nan
    classified = ClassifiedRaster(
        GRID, scores, np.linspace(0, 1, zone_count + 1)[1:-1], ZONE_NAMES_BY_COUNT[zone_count]
    )
    zoning = build_zoning_polygons(classified, None, min_area_ha)
    mapped_m2 = np.isfinite(scores).sum() * 900
    assert zoning.is_valid.all()
    assert zoning.area.min() >= min_area_ha * 1e4
    assert zoning.area.sum() == pytest.approx(mapped_m2)
    assert zoning.union_all().area == pytest.approx(mapped_m2)
    np.testing.assert_allclose(zoning.area_ha, zoning.area / 1e4)
    image = rasterize_zoning(zoning, GRID, zoning.zone)
    np.testing.assert_array_equal(image > 0, np.isfinite(scores))
    assert (image[classified.zones == zone_count] >= get_first_high_zone(zone_count)).mean() >= 0.95
    assert image[classified.zones == zone_count].min() > zone_count / 2


@pytest.mark.parametrize("max_cell_count", [1_000_000, 2000])  # cell by cell, and in blocks
@pytest.mark.parametrize("seed", range(3))
def test_isolated_top_cells_and_landslides_on_high_cells_are_never_low(seed, max_cell_count, monkeypatch):
    monkeypatch.setattr("landslide_lsm.zoning.zones.MAX_FOLD_MAP_CELL_COUNT", max_cell_count)
    scores = np.full(GRID.shape, 0.01, "f4")
    scores[:40] = 0.9  # holds over 99% of the highest zone
    top_cells, high_cells = np.random.default_rng(seed).choice(np.arange(5000, 8000), (2, 4), replace=False)
    top_cells[0], low_cell = scores.size - 1, scores.size - 60  # a corner, and a landslide on a low cell
    scores.flat[top_cells], scores.flat[high_cells] = 0.9, 0.7
    landslides = shapely.points(*GRID.get_cell_centers(np.r_[high_cells, low_cell]))
    classified = ClassifiedRaster(GRID, scores, np.array([0.2, 0.4, 0.6, 0.8]))
    zoning = build_zoning_polygons(classified, None, 10, landslides)
    image = rasterize_zoning(zoning, GRID, zoning.zone)
    assert image.flat[np.r_[top_cells, high_cells]].min() >= 3
    assert image.flat[low_cell] == 1
    assert zoning.area.min() >= 1e5


@pytest.mark.parametrize("max_cell_count", [1_000_000, 2000])  # cell by cell, and in blocks
def test_runout_raises_zones_and_smoothing_preserves_discs(max_cell_count, monkeypatch):
    monkeypatch.setattr("landslide_lsm.zoning.zones.MAX_FOLD_MAP_CELL_COUNT", max_cell_count)
    rows, columns = np.indices(GRID.shape)
    susceptibility, runout = (np.where(np.hypot(rows - 45, columns - x) < 18, 0.6, 0.4).astype("f4") for x in (28, 82))
    zoning = build_zoning_polygons(
        *(ClassifiedRaster(GRID, scores, np.array([0.5]), ["low", "high"]) for scores in (susceptibility, runout)), 10
    )
    discs = zoning[zoning.zone == 2].set_index("due_to")
    assert discs.centroid.x["susceptibility"] < discs.centroid.x["reach"]
    assert len(zoning) == 3
    block_size_m = 30 * np.ceil(np.sqrt(rows.size / max_cell_count))
    assert (discs.area > np.pi * 540**2).all()
    assert (discs.area < np.pi * (540 + 2 * block_size_m) ** 2).all()  # the highest zone has a margin of one block
    assert (discs.length**2 / discs.area < 1.1 * 4 * np.pi).all()  # a staircase has 1.6 times a circle's


def write_study_with_personal_data(directory, unit_keys="", home_keys=""):
    study = write_study(
        directory,
        extra=f'units = {{ path = "parcels.gpkg"{unit_keys} }}\n'
        f'exposure = {{ homes = {{ path = "homes.gpkg"{home_keys} }} }}',
    )
    cells = np.arange(35, 4200, 600)
    homes = build_points(cells).assign(occupant_surname="Private resident", street="Public street")
    homes.to_file(directory / "homes.gpkg")
    parcels = homes.buffer(100).to_frame("geometry").assign(owner="Private owner", Zone="Public parcel")
    parcels.to_file(directory / "parcels.gpkg")
    return study


def test_only_labelled_columns_are_published(tmp_path):
    study = write_study_with_personal_data(tmp_path, unit_keys=', label = "zone"')
    directory = map_study(study, tmp_path / "out", "logistic").folder
    files = [path for path in directory.rglob("*") if path.is_file()]
    assert [path.name for path in files if b"Private" in path.read_bytes()] == ["units.gpkg"]
    assert "Public parcel" in (directory / "map.html").read_text("utf-8")
    assert set(pd.read_csv(directory / "priorities.csv")["name"]) == {"Public parcel"}


def test_unlabelled_units_are_numbered_and_labelled_exposure_is_named(tmp_path):
    study = write_study_with_personal_data(tmp_path, home_keys=', label = "street"')
    directory = map_study(study, tmp_path / "out", "logistic", report=False).folder
    priorities = pd.read_csv(directory / "priorities.csv").set_index("kind")["name"]
    assert priorities["unit"].str.fullmatch(r"no\. \d").all()
    assert set(priorities["place"]) == {"Public street"}


@pytest.mark.parametrize("key", ["unit_keys", "home_keys"])
def test_missing_label_column_is_reported_before_fitting(tmp_path, key):
    (problem,) = check_study(write_study_with_personal_data(tmp_path, **{key: ', label = "title"'})).problems
    assert "no column 'title'" in str(problem)


def test_zoning_and_priorities_follow_rezoning(tmp_path):
    study = write_study(
        tmp_path, extra='exposure = { homes = { path = "homes.gpkg", field = "people" } }\nunits = "slopes"'
    )
    cells = np.arange(35, 4200, 97)
    homes = build_points(cells, people=1 + cells % 7, name=[f"={cell}" for cell in cells])
    homes.to_file(tmp_path / "homes.gpkg")
    result = map_study(study, tmp_path / "out!", "logistic", report=False)
    rezone(result.folder, "quantiles:3", ["a", "b", "c"], min_zone_ha=4)

    path = (result.folder / "zoning.gpkg").rename(tmp_path / "zoning.gpkg")
    zoning, unassessed, landslides = (
        gpd.read_file(path, layer=name) for name in ("zoning", "unassessed", "landslides")
    )
    assert set(zoning["name"]) <= set("abc")
    assert zoning.area.min() >= 4e4
    assert len(landslides) == 120
    assert unassessed.area.sum() == (read_raster(result.folder / "applicability.tif") == 0).sum() * 900
    assert sum(row["held_out_landslides"] for row in result.metrics["zoning"]["test"]) == 120

    scores = np.maximum(result.susceptibility, read_raster(result.folder / "reach.tif")).flat[cells]
    homes["stake"] = homes.people * scores / (1 - scores)
    priorities = pd.read_csv(result.folder / "priorities.csv")
    assert priorities.query("kind == 'place'")["name"].tolist() == ("'" + homes.nlargest(8, "stake")["name"]).tolist()
    units = gpd.read_file((result.folder / "units.gpkg").rename(tmp_path / "units.gpkg")).geometry
    top_unit = units[np.argmax([homes.stake[homes.within(unit)].sum() for unit in units])]
    assert top_unit.contains(shapely.Point(priorities.x[0], priorities.y[0]))
    assert priorities.zone.max() == 3
