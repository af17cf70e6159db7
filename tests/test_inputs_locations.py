"""Locations and exposure: datum shifts apply to degrees, densities are converted, and names stay text."""

import docx
import geopandas as gpd
import numpy as np
import pytest
import rasterio
import shapely
from affine import Affine
from playwright.sync_api import expect
from pyproj import CRS, Geod, Transformer
from studies import HILLS, PRONE, SHAPE, TRANSFORM, build_points, sample_weighted_cells, save_raster, write_study

import landslide_lsm as lsm
from landslide_lsm.config.study import Layer, read_study
from landslide_lsm.data.layers import load_layers
from landslide_lsm.errors import InputError
from landslide_lsm.evaluation.diagnostics import check_target_leakage
from landslide_lsm.evaluation.inspection import find_location_cell
from landslide_lsm.factors.stack import FactorStack
from landslide_lsm.raster.grid import Grid
from landslide_lsm.reporting.report_data import ReportData
from landslide_lsm.reporting.web_map import render_web_map
from landslide_lsm.sampling.sample_set import load_sample_set
from landslide_lsm.zoning.exposure import build_exposure_table, build_priority_table, read_exposure_points
from landslide_lsm.zoning.zones import ClassifiedRaster

TWD67_TRANSFORM = Affine(30, 0, 249_000, 0, -30, 2_661_000)
TWD67_SHIFT = [-752, -358, -179]
SCHOOL_CELL = 30 * SHAPE[1] + 40
SCHOOL_X, SCHOOL_Y = TWD67_TRANSFORM @ (40.5, 30.5)
# PROJ transforms TWD67 to WGS 84 only through TWD97.
SCHOOL_DEGREES = gpd.points_from_xy([SCHOOL_X], [SCHOOL_Y], crs=3828).to_crs(3826).to_crs(4326)[0].coords[0]
SCHOOL_QUERY = "{},{}".format(*SCHOOL_DEGREES)


@pytest.mark.parametrize("epsg", [3828, 3821])
def test_degrees_need_a_shift_on_a_twd67_grid(tmp_path, epsg):
    x, y = Transformer.from_crs(3828, epsg, always_xy=True).transform(SCHOOL_X, SCHOOL_Y)
    size = 30 if epsg == 3828 else 3e-4
    save_raster(
        tmp_path / "dem.tif", HILLS, f"EPSG:{epsg}", Affine(size, 0, x - 40.5 * size, 0, -size, y + 30.5 * size)
    )

    def locate_school(study_text):
        (tmp_path / "study.toml").write_text(f'dem = "dem.tif"\n{study_text}')
        return find_location_cell(SCHOOL_QUERY, FactorStack(load_layers(read_study(tmp_path))))[1]

    with pytest.raises(InputError, match="--at: .*shift_to_wgs84"):
        locate_school("")
    assert locate_school(f"shift_to_wgs84 = {TWD67_SHIFT}") == SCHOOL_CELL
    assert locate_school('shift_to_wgs84 = "none"') != SCHOOL_CELL


def test_priority_degrees_follow_the_shift():
    classified = ClassifiedRaster(
        Grid(CRS(3828), TWD67_TRANSFORM, SHAPE), np.full(SHAPE, 0.5, "f4"), np.array([0.2, 0.4, 0.6, 0.8])
    )
    locations = [{"name": "school", "x": SCHOOL_X, "y": SCHOOL_Y}]
    assert build_priority_table({}, None, locations, classified, None).longitude.isna().all()
    (row,) = build_priority_table({}, None, locations, classified, None, TWD67_SHIFT).itertuples()
    assert Geod(ellps="WGS84").inv(row.longitude, row.latitude, *SCHOOL_DEGREES)[2] < 15


@pytest.fixture(scope="module")
def twd67_directory(tmp_path_factory):
    """A full result on a TWD67 grid, in which every name is one that pandas reads as missing."""
    directory = tmp_path_factory.mktemp("twd67")
    save_raster(directory / "dem.tif", HILLS, "EPSG:3828", TWD67_TRANSFORM)
    build_points(sample_weighted_cells(PRONE, 120), transform=TWD67_TRANSFORM, crs=3828).to_file(
        directory / "slides.gpkg"
    )
    (directory / "homes.csv").write_text(f"name,x,y\nnull,{SCHOOL_X},{SCHOOL_Y}\n")
    (directory / "study.toml").write_text(
        'dem = "dem.tif"\ninventory = "slides.gpkg"\nzone_names = ["None", "N/A", "nan"]\n'
        '[exposure]\nNULL = { path = "homes.csv", crs = 3828 }'
    )
    lsm.map_study(directory, directory / "result", "logistic", at=[f"NA:{SCHOOL_X},{SCHOOL_Y}"])
    return directory / "result"


def test_missing_value_words_stay_text(twd67_directory):
    report_data = ReportData(twd67_directory)
    assert report_data.zone_names == ["None", "N/A", "nan"]
    assert report_data.priorities["name"].tolist() == ["NA", "null"]
    tables = docx.Document(twd67_directory / "report.docx").tables
    cell_texts = {cell.text.removeprefix("■ ") for table in tables for row in table.rows for cell in row.cells}
    assert {"None", "N/A", "NA", "null", "NULL"} <= cell_texts


def test_report_gives_grid_coordinates_without_a_shift(twd67_directory):
    report = (twd67_directory / "report.html").read_text("utf-8")
    assert f"{SCHOOL_X:.0f},\xa0{SCHOOL_Y:.0f}" in report
    assert any("shift_to_wgs84" in note for note in ReportData(twd67_directory).run.notes)


@pytest.mark.parametrize(
    ("shift", "selector", "expected"),
    [(None, "#answer", "no known shift"), (TWD67_SHIFT, ".leaflet-popup-content", f"{SCHOOL_DEGREES[0]:.4f}"[:-1])],
)
def test_web_map_degrees_follow_the_shift(twd67_directory, browser, shift, selector, expected):
    report_data = ReportData(twd67_directory)
    report_data.run.study["shift_to_wgs84"] = shift
    page = browser.new_page()
    page.set_content(render_web_map(report_data))
    page.get_by_label("Find a place").fill(f"{SCHOOL_X}, {SCHOOL_Y}" if shift else SCHOOL_QUERY)
    page.keyboard.press("Enter")
    expect(page.locator(selector)).to_contain_text(expected)


GRID = Grid(CRS(32643), TRANSFORM, SHAPE)
HECTARE_TRANSFORM = TRANSFORM @ Affine.scale(10 / 3)


def save_population(path, band_unit, transform=HECTARE_TRANSFORM, crs="EPSG:32643"):
    """200 in each of 6 x 6 cells, which are 100 m wide by default."""
    save_raster(path, np.full((6, 6), 200, "f4"), crs, transform)
    with rasterio.open(path, "r+") as file:
        file.units = [band_unit]


def sum_exposure(layer, grid=GRID):
    total = build_exposure_table({"people": layer}, grid, np.ones(grid.shape, "u1")).amount.sum()
    assert read_exposure_points(layer, grid).amount.sum() == pytest.approx(total)
    return total


@pytest.mark.parametrize(
    ("band_unit", "study_unit", "per_cell"),
    [
        ("people/km2", None, 2),
        ("Persons per square kilometer", None, 2),
        ("ha-1", None, 200),
        ("people per sq mi", None, 200 / 258.9988),
        ("", "people/km²", 2),
        ("people/km2", "people/cell", 200),
        ("people", None, 200),
        ("", None, 200),
    ],
)
def test_exposure_density_is_converted(tmp_path, band_unit, study_unit, per_cell):
    save_population(tmp_path / "people.tif", band_unit)
    assert sum_exposure(Layer(path=tmp_path / "people.tif", unit=study_unit)) == pytest.approx(36 * per_cell)


def test_exposure_density_in_degrees(tmp_path):
    transform = Affine(0.1, 0, 10, 0, -0.1, 60.6)
    save_population(tmp_path / "people.tif", "km-2", transform, "EPSG:4326")
    outline = shapely.box(10, 60, 10.6, 60.6).segmentize(0.01)
    area_km2 = Geod(ellps="WGS84").geometry_area_perimeter(outline)[0] / 1e6
    total = sum_exposure(Layer(path=tmp_path / "people.tif"), Grid(CRS(4326), transform, (6, 6)))
    assert total == pytest.approx(200 * area_km2, rel=1e-4)


@pytest.mark.parametrize(("name", "band_unit"), [("people", "people/km"), ("people", "density"), ("pop_density", "")])
def test_exposure_of_unclear_unit_is_refused(tmp_path, name, band_unit):
    save_population(tmp_path / f"{name}.tif", band_unit)
    with pytest.raises(InputError, match='unit = "people/km2"'):
        sum_exposure(Layer(path=tmp_path / f"{name}.tif"))


@pytest.mark.parametrize("path", ["road.gpkg", "road.tif"])
def test_road_under_every_landslide_is_no_leak(tmp_path, path):
    columns = np.arange(SHAPE[1])
    road_cells = (30 + 10 * np.sin(columns / 12)).round().astype(int) * SHAPE[1] + columns
    study = write_study(tmp_path, np.random.default_rng(0).choice(road_cells, 40, replace=False), factors={})
    road = shapely.LineString(build_points(road_cells).get_coordinates())
    gpd.GeoSeries([road], crs=32643).to_file(tmp_path / "road.gpkg")
    save_raster(tmp_path / "road.tif", np.isin(np.arange(HILLS.size), road_cells).reshape(SHAPE).astype("u1"))
    study.write_text(f'{study.read_text()}\nroad = {{ path = "{path}", kind = "distance" }}')
    (warning,) = check_target_leakage(load_sample_set(study))
    assert "“road” alone scores almost perfectly" in warning
