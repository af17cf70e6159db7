"""Totals by unit and by zone, against an overlay of polygons that is measured on the ellipsoid."""

from dataclasses import dataclass

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
from affine import Affine
from pyproj import CRS, Geod
from rasterio import features
from scipy import ndimage

from landslide_lsm import map_study, predict, rezone
from landslide_lsm.config.study import Layer, Study, read_study
from landslide_lsm.data.layers import load_layers
from landslide_lsm.datasets.simulated import (
    build_covering_grid,
    load_jacksboro_dem,
    write_example,
    write_simulated_raster,
)
from landslide_lsm.errors import InputError
from landslide_lsm.raster.grid import Grid
from landslide_lsm.zoning.exposure import build_exposure_table
from landslide_lsm.zoning.units import (
    build_unit_table,
    count_landslides_by_unit,
    delineate_slope_units,
    list_user_columns,
    read_geopackage_layer,
    read_units,
    save_units,
)
from landslide_lsm.zoning.zonal_statistics import compute_lengths_by_zone_m, compute_polygon_statistics
from landslide_lsm.zoning.zones import ClassifiedRaster

ELLIPSOID = Geod(ellps="WGS84")
FRACTION_COLUMNS = [f"share_{name}" for name in ("not_mapped", "very_low", "low", "moderate", "high", "very_high")]
SCORES = np.arange(1, 6) / 6
EDGES = np.array([0.25, 0.4, 0.6, 0.75])


@dataclass
class SyntheticResult:
    """A synthetic result, whose score is the zone number divided by 6."""

    study: Study
    grid: Grid
    elevation: np.ndarray
    zones: np.ndarray

    @classmethod
    def from_study(cls, path):
        layers = load_layers(read_study(path))
        smooth = ndimage.uniform_filter(np.nan_to_num(layers.elevation), 5)
        zones = 1 + np.digitize(smooth, np.quantile(smooth[layers.valid_mask], [0.2, 0.4, 0.6, 0.8])).astype("uint8")
        zones[~layers.valid_mask] = zones[20:50, 30:60] = 0
        return cls(layers.study, layers.grid, layers.elevation, zones)

    def classify_scores(self, edges=EDGES):
        return ClassifiedRaster(self.grid, np.where(self.zones, self.zones / 6, np.nan).astype("float32"), edges)

    def build_units(self, source, directory):
        if source == "slopes":
            geometries = delineate_slope_units(self.elevation, self.grid, self.zones > 0)
        else:
            geometries = read_units(source, self.grid)
        save_units(build_unit_table(geometries, self.classify_scores()), directory / "units.gpkg")
        return gpd.read_file(directory / "units.gpkg")

    def compute_exposure(self, layer):
        return build_exposure_table({"it": layer}, self.grid, self.zones).pivot(index="zone", columns="measure").amount


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return SyntheticResult.from_study(write_example(tmp_path_factory.mktemp("example"), 100, 120))


@pytest.fixture(scope="module")
def kaghan(shared):
    return SyntheticResult.from_study(shared / "kaghan" / "study.toml")


def measure_geodesic(geometries, crs):
    """Return the geodesic area of polygons in square metres, or the length of lines in metres."""
    geometries = gpd.GeoSeries(geometries, crs=crs).to_crs(4326).orient_polygons()
    return np.array(
        [ELLIPSOID.geometry_area_perimeter(s)[0] if s.area else ELLIPSOID.geometry_length(s) for s in geometries]
    )


def compute_reference_overlay(geometries, grid, zones):
    """Return each geometry's area or length per zone, by intersection with the zone polygons."""
    geometries = geometries.to_crs(grid.crs).make_valid(method="structure").to_numpy()
    outlines, outline_zones = zip(*features.shapes(zones, zones > 0, transform=grid.transform), strict=True)
    outlines = np.array([shapely.geometry.shape(outline) for outline in outlines])
    shape, outline = shapely.STRtree(outlines).query(geometries, "intersects")
    parts = shapely.intersection(geometries[shape], outlines[outline])
    has_same_dimension = shapely.get_dimensions(parts) == shapely.get_dimensions(geometries[shape])
    table = np.zeros((len(geometries), 6))
    np.add.at(
        table,
        (shape[has_same_dimension], np.int_(outline_zones)[outline[has_same_dimension]]),
        measure_geodesic(parts[has_same_dimension], grid.crs),
    )
    table[:, 0] = measure_geodesic(geometries, grid.crs) - table.sum(axis=1)
    return table


def assert_unit_statistics(units, result):
    expected = compute_reference_overlay(units.geometry, result.grid, result.zones)
    np.testing.assert_allclose(units.area_km2, expected.sum(axis=1) / 1e6, rtol=2e-3)
    np.testing.assert_allclose(units[FRACTION_COLUMNS], expected / expected.sum(axis=1, keepdims=True), atol=1e-3)
    by_zone, scored = expected[:, 1:], expected[:, 1:].any(axis=1)
    mean = by_zone[scored] @ SCORES / by_zone[scored].sum(axis=1)
    np.testing.assert_allclose(units.mean_score[scored], mean, atol=1e-4)
    np.testing.assert_allclose(units.max_score[scored], ((by_zone[scored] > 1e-3) * SCORES).max(axis=1), 1e-6)
    density = by_zone[scored] @ (SCORES / (1 - SCORES)) / by_zone[scored].sum(axis=1)
    np.testing.assert_allclose(units.relative_density[scored], density, rtol=1e-3)
    np.testing.assert_array_equal(units.zone[scored], 1 + np.digitize(density, EDGES / (1 - EDGES)))
    assert not units.zone[~scored].any()
    assert units.mean_score[~scored].isna().all()


def write_vector_layer(directory, geometries, crs, **columns):
    gpd.GeoDataFrame(columns, geometry=list(geometries), crs=crs).to_file(directory / "shapes.geojson")
    return Layer(path=directory / "shapes.geojson")


@pytest.mark.parametrize("source", ["units", "exposure.parcels", "inventory"])  # large; small; overlapping
def test_example_unit_statistics(example, source, tmp_path):
    landslides = gpd.read_file(example.study.inventory.path).to_crs(example.grid.crs).geometry
    units = example.build_units(example.study.layers()[source], tmp_path)
    assert_unit_statistics(units, example)
    assert count_landslides_by_unit(units, landslides).tolist() == [
        landslides.representative_point().within(unit).sum() for unit in units.geometry
    ]


def test_kaghan_landslide_polygons_as_units(kaghan, tmp_path):
    units = kaghan.build_units(kaghan.study.inventory, tmp_path)
    assert len(units) == 3820
    assert "Year_obs" in units
    assert "landslides" not in units
    assert_unit_statistics(units[::8].reset_index(), kaghan)


@pytest.mark.parametrize("area", ["example", "kaghan"])
def test_slope_units_partition_the_map(area, request, tmp_path):
    result = request.getfixturevalue(area)
    units = result.build_units("slopes", tmp_path)
    cover_count = features.rasterize(
        units.geometry, result.grid.shape, transform=result.grid.transform, merge_alg=rasterio.enums.MergeAlg.add
    )
    np.testing.assert_array_equal(cover_count, result.zones > 0)
    by_zone_km2 = [((result.zones == zone).sum(axis=1) @ result.grid.cell_area_m2) / 1e6 for zone in range(1, 6)]
    np.testing.assert_allclose(units.area_km2 @ units[FRACTION_COLUMNS[1:]], by_zone_km2)
    assert units.is_valid.all()


def test_slope_units_have_more_uniform_aspect_than_blocks(kaghan):
    elevation = kaghan.elevation[300:600, 200:500]
    grid = Grid(kaghan.grid.crs, kaghan.grid.transform, elevation.shape)
    units = delineate_slope_units(elevation, grid, np.isfinite(elevation))
    south, east = np.gradient(elevation)
    aspect_vectors = np.nan_to_num(np.exp(1j * np.arctan2(south, east)))

    def compute_aspect_coherence(labels):
        return pd.Series(aspect_vectors.ravel()).groupby(labels.ravel()).sum().abs().sum()

    hillsides = features.rasterize(
        zip(units.geometry, units.slope_unit, strict=True), grid.shape, transform=grid.transform
    )
    rows, columns = np.indices(grid.shape) // int(300 / np.sqrt(len(units)))
    assert compute_aspect_coherence(hillsides) > compute_aspect_coherence(rows * 300 + columns)


def test_user_columns_survive_rezoning(example, tmp_path):
    districts = gpd.read_file(example.study.units.path).geometry[:2]
    user_columns = {"ZONE": ["住宅", "=1"], "fid": ["a", "a"], "geom": [1, 2]}
    before = example.build_units(write_vector_layer(tmp_path, districts, 4326, **user_columns), tmp_path)
    path = tmp_path / "units.gpkg"
    saved_units = read_geopackage_layer(path, "units")
    user_units = saved_units[[*list_user_columns(saved_units), "geometry"]]
    save_units(build_unit_table(user_units, example.classify_scores(np.array([0.01, 0.97, 0.98, 0.99]))), path)
    after = gpd.read_file(tmp_path / "units.gpkg")
    assert after.ZONE_original.tolist() == ["住宅", "=1"]
    assert after.fid_original.tolist() == ["a", "a"]
    assert list(after) == list(before)
    assert after.zone.tolist() == [2, 2]


def test_invalid_units_are_rejected(example, tmp_path):
    for layer, cause in [(example.study.dem, "a raster"), (example.study.exposure["roads"], "has none")]:
        with pytest.raises(InputError, match=cause):
            example.build_units(layer, tmp_path)
    (tmp_path / "study.toml").write_text('units = "slopes"\n[factors]\nrain = "rain.tif"')
    with pytest.raises(InputError, match="needs a DEM"):
        read_study(tmp_path)


@pytest.mark.parametrize(
    "grid",
    [
        Grid(CRS(4326), Affine(0.001, 0, 10, 0, -0.001, 60), (12, 17)),
        Grid(CRS(3857), Affine(30, 0, 1_113_195, 0, -50, 8_399_738), (12, 17)),
        Grid(CRS(2227), Affine(100, 0, 6_000_000, 0, -100, 2_100_000), (12, 17)),
    ],
    ids=["degrees", "web-mercator", "feet"],
)
def test_random_geometries_in_non_metric_crs(grid, monkeypatch):
    monkeypatch.setattr("landslide_lsm.zoning.zonal_statistics.BATCH_VERTEX_COUNT", 50)
    rng = np.random.default_rng(0)
    zones = rng.integers(0, 6, grid.shape).astype("uint8")
    corners = rng.uniform(-4, 20, (60, 1, 2)) + rng.normal(0, 1, (60, 6, 2)) * rng.choice([0.1, 1, 6], (60, 1, 1))
    lines = shapely.linestrings(np.stack(grid.transform @ (corners[..., 0], corners[..., 1]), axis=-1))
    polygons = shapely.make_valid(shapely.polygons(shapely.get_coordinates(lines).reshape(60, 6, 2)))
    for geometries, actual in [
        (lines, compute_lengths_by_zone_m(lines, grid, zones)),
        (polygons, compute_polygon_statistics(polygons, grid, zones)[0]),
    ]:
        expected = compute_reference_overlay(gpd.GeoSeries(geometries, crs=grid.crs), grid, zones)
        assert (abs(actual[:, :6] - expected) < 1e-3 * expected.sum(axis=1, keepdims=True)).all()


def test_lines_on_cell_and_grid_boundaries_count_once():
    grid, zones = Grid(CRS(32616), Affine(10, 0, 500_000, 0, -10, 40), (4, 4)), np.ones((4, 4), "uint8")
    edge = shapely.box(*grid.bounds).exterior
    lines = np.array([shapely.LineString(edge), shapely.LineString(edge.buffer(10, join_style="mitre").interiors[0])])
    np.testing.assert_allclose(
        compute_lengths_by_zone_m(lines, grid, zones)[:, :6], [[0, 160, 0, 0, 0, 0], [0, 80, 0, 0, 0, 0]]
    )


def test_polygon_spanning_many_strips():
    grid = Grid(CRS(32616), Affine(10, 0, 500_000, 0, -10, 20_000), (2000, 2000))
    zones = np.repeat(np.arange(1, 6, dtype="uint8"), 400 * 2000).reshape(grid.shape)
    disc = shapely.Point(510_000, 10_000).buffer(9876)
    stripes = [shapely.box(0, 16_000 - 4000 * i, 1e6, 20_000 - 4000 * i) for i in range(5)]
    np.testing.assert_allclose(
        compute_polygon_statistics(np.array([disc]), grid, zones)[0][0, 1:6], shapely.area(disc.intersection(stripes))
    )


def assert_exposure(result, layer, measure, per_unit):
    expected = compute_reference_overlay(
        gpd.read_file(layer.path, layer=layer.layer).geometry, result.grid, result.zones
    ).sum(axis=0)
    np.testing.assert_allclose(
        result.compute_exposure(layer)[measure] * per_unit, expected, 2e-3, 1e-3 * expected.sum()
    )


def test_example_exposure(example):
    assert_exposure(example, example.study.exposure["roads"], "length_km", 1e3)
    assert_exposure(example, example.study.exposure["parcels"], "area_km2", 1e6)
    for name in ["buildings", "parcels"]:
        layer = example.study.exposure[name]
        points = gpd.read_file(layer.path, layer=name).to_crs(example.grid.crs).representative_point()
        rows, columns = rasterio.transform.rowcol(example.grid.transform, points.x, points.y)
        expected = np.bincount(np.pad(example.zones, 200)[rows + 200, columns + 200], minlength=6)
        assert example.compute_exposure(layer)["count"].tolist() == expected.tolist()


def test_kaghan_exposure(kaghan):
    assert_exposure(kaghan, kaghan.study.factors["faults"], "length_km", 1e3)
    assert_exposure(kaghan, Layer(path=kaghan.study.path.with_name("Geology.shp")), "area_km2", 1e6)


def test_field_is_apportioned_by_area(example, tmp_path):
    tracts = gpd.read_file(example.study.units.path).geometry[:4]
    layer = write_vector_layer(tmp_path, tracts, 4326, people=[500, None, 30, -1], name=list("abcd"))
    extents = compute_reference_overlay(tracts, example.grid, example.zones)
    actual = example.compute_exposure(layer.model_copy(update={"field": "People", "nodata": -1}))
    np.testing.assert_allclose(actual["sum"], [500, 0, 30, 0] / extents.sum(axis=1) @ extents, atol=0.05)
    with pytest.raises(InputError, match="'name' cannot be summed"):
        example.compute_exposure(layer.model_copy(update={"field": "name"}))


@pytest.mark.parametrize(("crs", "cell_size"), [("EPSG:32616", 25), ("EPSG:3857", 170), ("EPSG:4326", 0.02)])
def test_raster_sum_is_conserved_and_apportioned_by_area(crs, cell_size, tmp_path):
    rng = np.random.default_rng(0)
    grid = load_jacksboro_dem(12, 10)[1]
    zones, source = rng.integers(0, 6, grid.shape).astype("uint8"), build_covering_grid(grid, crs, cell_size)
    people = rng.integers(0, 100, source.shape).astype("float32")
    people[0, 0] = np.nan
    write_simulated_raster(tmp_path / "people.tif", people, source)
    actual = SyntheticResult(None, grid, None, zones).compute_exposure(Layer(path=tmp_path / "people.tif"))["sum"]
    assert actual.sum() == pytest.approx(np.nansum(people), rel=1e-12)

    centers = gpd.GeoSeries.from_xy(*source.get_cell_centers(np.arange(people.size)), crs=crs).to_numpy()
    cells = gpd.GeoSeries(shapely.buffer(centers, cell_size / 2, cap_style="square"), crs=crs)
    extents = compute_reference_overlay(cells, grid, zones)
    np.testing.assert_allclose(actual, np.nan_to_num(people.ravel()) / extents.sum(axis=1) @ extents, rtol=1e-3)


def test_aligned_and_disjoint_exposure_rasters(example, tmp_path):
    by_zone = np.bincount(example.zones.ravel(), np.ravel(example.elevation))
    np.testing.assert_allclose(example.compute_exposure(example.study.dem)["sum"], by_zone)
    disjoint_grid = Grid(CRS(32643), Affine(100, 0, 400_000, 0, -100, 3_800_000), (4, 6))
    write_simulated_raster(tmp_path / "far.tif", np.ones(disjoint_grid.shape, "uint8"), disjoint_grid)
    assert example.compute_exposure(Layer(path=tmp_path / "far.tif"))["sum"].tolist() == [24, 0, 0, 0, 0, 0]


@pytest.fixture(scope="module")
def three_zone_result(tmp_path_factory):
    study = write_example(tmp_path_factory.mktemp("three"), 100, 120)
    text = study.read_text().replace('units = "simulated_districts.geojson"', 'units = "slopes"')
    study.write_text('zone_names = ["vert", "=bleu", "rouge vif"]\n' + text)
    return map_study(study, study.parent / "map", "logistic", report=False)


def test_unit_zones_are_validated_on_fold_maps(three_zone_result):
    directory, grid = three_zone_result.folder, three_zone_result.grid
    units, landslides = gpd.read_file(directory / "units.gpkg"), pd.read_csv(directory / "landslide_scores.csv")
    labels = features.rasterize(zip(units.geometry, units.index, strict=True), grid.shape, -1, transform=grid.transform)
    expected = np.zeros(3, int)
    for fold, scores in enumerate(np.load(directory / "fold_maps.npy"), 1):
        density = ndimage.mean(scores / (1 - scores), labels, units.index)
        zones = np.digitize(density / (1 + density), three_zone_result.run["zones"]["edges"])
        test_landslides = landslides[landslides.fold == fold]
        expected += np.bincount(
            zones[labels.flat[grid.locate_cells(test_landslides.x, test_landslides.y)]], minlength=3
        )
    test = pd.DataFrame(three_zone_result.metrics["units"])
    assert test.held_out_landslides.tolist() == expected.tolist()
    assert (test.held_out_landslides / test.area_share).dropna().is_monotonic_increasing


def test_custom_zones_apply_to_every_file_and_can_be_replaced(three_zone_result, tmp_path):
    def read_zone_names(result_directory):
        fractions = gpd.read_file(result_directory / "units.gpkg").filter(regex="^share_(?!not_mapped)")
        names = pd.read_csv(result_directory / "zones.csv").name.str.lstrip("'").tolist()
        assert list(fractions) == [f"share_{name.replace(' ', '_')}" for name in names]
        assert pd.read_csv(result_directory / "exposure.csv").name.str.lstrip("'").unique().tolist() == [
            *names,
            "not mapped",
        ]
        assert all(
            f"{len(names)} {names[-1]}" in (result_directory / name).read_text() for name in ("zones.qml", "units.qml")
        )
        with rasterio.open(result_directory / "zones.tif") as file:
            assert file.read().max() == len(names)
            assert file.colormap(1)[len(names)] == (0x7D, 0x10, 0x35, 255)
        return names

    result_directory = three_zone_result.folder
    assert read_zone_names(result_directory) == ["vert", "=bleu", "rouge vif"]
    assert read_zone_names(
        predict(result_directory, result_directory.parent, tmp_path, quick=True).folder
    ) == read_zone_names(result_directory)
    assert rezone(result_directory, "quantiles:7").area_share.tolist() == pytest.approx([1 / 7] * 7, abs=0.01)
    assert read_zone_names(result_directory)[-1] == "extremely high"
    rezone(result_directory, "captured:80", ["no", "yes"])
    assert read_zone_names(result_directory) == ["no", "yes"]
    rezone(result_directory, "0.3,0.6")
    assert read_zone_names(result_directory) == ["vert", "=bleu", "rouge vif"]


@pytest.mark.parametrize(
    ("zones", "names", "message"),
    [
        ("quantiles:8", [], "two to seven"),
        ("0.6,0.3", [], "increasing"),
        ("0.3,0.6", ["a", "b"], "2 names for 3 zones"),
        ("quantiles", ["a"], "1 names"),
        ("quantiles", ["a", "A"], "repeated"),
    ],
)
def test_invalid_zones_are_rejected(zones, names, message, tmp_path):
    with pytest.raises(InputError, match=message):
        rezone(tmp_path, zones, names)
