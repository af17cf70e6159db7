"""Ambiguous rasters give correct values or an `InputError`, and valid rasters are unchanged."""

import struct
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import geopandas as gpd
import numpy as np
import pandas as pd
import pyogrio
import pytest
import rasterio
import rasterio.shutil
import shapely
from affine import Affine
from pyproj import Transformer
from rasterio.enums import ColorInterp
from scipy.io import netcdf_file
from studies import CRS, HILLS, RAIN, ROCK, SHAPE, TRANSFORM, build_points, save_raster, simulate_field

from landslide_lsm.config.study import read_study
from landslide_lsm.data.discovery import draft_study
from landslide_lsm.data.factor_layers import CategoricalLayer, FeatureLayer, NumericLayer
from landslide_lsm.data.inventory import read_inventory
from landslide_lsm.data.layers import load_layers
from landslide_lsm.errors import InputError
from landslide_lsm.factors.stack import FactorStack
from landslide_lsm.io import nodata as glance
from landslide_lsm.pipeline.input_validation import check_study
from landslide_lsm.zoning.exposure import build_exposure_table

ROWS, COLUMNS = np.indices(SHAPE)
COLLAR = np.hypot(ROWS - 30, COLUMNS - 35) > 28
STRIP = COLUMNS > 55
LOW_HILLS = 60 + 8 * simulate_field(1)
CODES = np.random.default_rng(0).permutation(42)[ROWS // 10 * 7 + COLUMNS // 10].astype("u1")


@pytest.fixture
def load_study(tmp_path, monkeypatch):
    """Load a study in the working directory. Arrays are saved first, and `keys` apply to the factor."""
    monkeypatch.chdir(tmp_path)

    def load_study(dem=HILLS, factor=None, keys="", study_text=""):
        if not isinstance(dem, str):
            save_raster("dem.tif", dem)
        if isinstance(factor, np.ndarray):
            save_raster("f.tif", factor)
        text = f"dem = {dem}\n" if isinstance(dem, str) else 'dem = "dem.tif"\n'
        if factor is not None:
            path = factor if isinstance(factor, str) else "f.tif"
            study_text += f'\n[factors]\nf = {{ path = "{path}"{", " + keys if keys else ""} }}'
        (tmp_path / "study.toml").write_text(text + study_text, encoding="utf-8")
        return load_layers(read_study(tmp_path))

    return load_study


def save_bands(path, bands, **attributes):
    with rasterio.open(path, "w", "GTiff", *SHAPE[::-1], len(bands), CRS, TRANSFORM, bands.dtype) as file:
        for name, value in attributes.items():
            setattr(file, name, value)
        file.write(bands)


@pytest.mark.parametrize("nodata_mask", [COLLAR, STRIP, simulate_field(5) > 1.5], ids=["collar", "strip", "voids"])
@pytest.mark.parametrize(
    ("nodata", "dtype"), [(0, "f4"), (0, "u2"), (-1, "i2"), (-999, "f4"), (-500, "i2"), (8888, "i2"), (65535, "u2")]
)
def test_undeclared_nodata_in_dem_and_numeric_factor(load_study, nodata_mask, nodata, dtype):
    layers = load_study(np.where(nodata_mask, nodata, HILLS).astype(dtype))
    assert np.array_equal(layers.valid_mask, ~nodata_mask)
    assert f"In dem, {nodata} is taken for no data" in layers.notes[0]
    rain = np.where(nodata_mask, nodata, 700 + 60 * RAIN).astype(dtype)
    is_ambiguous = nodata_mask is not COLLAR and nodata not in (-999, 65535)
    if is_ambiguous:
        with pytest.raises(InputError, match=f"f.tif: the value {nodata} .*nodata = "):
            load_study(factor=rain)
    assert np.array_equal(
        load_study(factor=rain, keys=f"nodata = {nodata}" if is_ambiguous else "").valid_mask, ~nodata_mask
    )


def test_undeclared_nodata_in_low_mixed_and_packed_rasters(load_study):
    assert np.array_equal(load_study(np.where(COLLAR, 0, LOW_HILLS)).valid_mask, ~COLLAR)
    mixed_nodata = np.select([STRIP, COLLAR], [-999, 0], HILLS)
    assert np.array_equal(load_study(mixed_nodata).valid_mask, ~(STRIP | COLLAR))
    assert np.array_equal(load_study(np.where(COLLAR, -1, LOW_HILLS - LOW_HILLS.min() + 1)).valid_mask, ~COLLAR)
    for nodata in 0, 65535:
        save_bands("packed.tif", np.where(COLLAR, nodata, HILLS * 10).astype("u2")[None], scales=[0.1], offsets=[3.3])
        assert np.array_equal(load_study('"packed.tif"').valid_mask, ~COLLAR)
    assert load_study(factor=mixed_nodata, keys="nodata = []").valid_mask.all()


@pytest.mark.parametrize(("nodata", "dtype"), [(255, "u1"), (-128, "i1"), (-99, "i2"), (32767, "i2"), (65535, "f4")])
def test_undeclared_nodata_in_categorical_factor(load_study, nodata, dtype):
    layers = load_study(factor=np.where(STRIP, nodata, ROCK.astype(int)).astype(dtype))
    assert layers.factors["f"].labels == ("1", "2", "3")
    assert np.array_equal(layers.valid_mask, ~STRIP)


@pytest.mark.parametrize("nodata", [0, -999, 32767])
def test_nodata_outside_sampled_blocks_is_detected(load_study, monkeypatch, nodata):
    monkeypatch.setattr(glance, "SAMPLE_BLOCK_SIZE", 4)
    assert np.argwhere(~load_study(np.where((ROWS == 7) & (COLUMNS == 9), nodata, HILLS)).valid_mask).tolist() == [
        [7, 9]
    ]


ORDINARY_DEMS = {
    "ground below the sea": np.where(np.abs(HILLS - 1000) < 10, 0, HILLS - 1000),
    "an escarpment": HILLS + 600 * STRIP,
    "lakes and a level top": HILLS.clip(960, 1080).round(),
    "terraces": HILLS // 50 * 50,
}


@pytest.mark.parametrize("name", ORDINARY_DEMS)
def test_valid_dem_has_no_false_nodata(load_study, name):
    layers = load_study(ORDINARY_DEMS[name].astype("f4"))
    assert layers.valid_mask.all()
    assert not layers.notes


ORDINARY_FACTORS = {
    "a mask": np.uint8(255 * STRIP),
    "a rare class": np.where((ROWS < 4) & (COLUMNS < 4), 999, ROCK.astype("i2")),
    "a class 0": np.uint8(ROCK * 100 * ~COLLAR // 2),
    "grey levels": np.uint8(np.clip(128 + 60 * RAIN, 0, 255)),
    "a heavy tail": np.exp(4 * np.random.default_rng(0).normal(size=SHAPE)),
    "mostly none": np.maximum(RAIN - 1, 0),
    "distances": 30.0 * np.maximum(COLUMNS - 20, 0),
}


@pytest.mark.parametrize("name", ORDINARY_FACTORS)
def test_valid_factor_has_no_false_nodata(load_study, name):
    layers = load_study(factor=ORDINARY_FACTORS[name])
    assert layers.valid_mask.all()
    assert not getattr(layers.factors["f"], "circular", False)


OUTCROP = np.hypot(ROWS - 30, COLUMNS - 35) < 12
TAGGED_FACTORS = {
    "zero soil depth": (np.where(OUTCROP, 0, 70 + ROWS).astype("u1"), 255),
    "wettest gauge": (np.where(OUTCROP, 2450, 1400 + 10 * (ROWS // 5)).astype("f4"), -9999),
    "class 127": (np.where(OUTCROP, 127, ROCK), 0),
    "class 255": (np.where(OUTCROP, 255, ROCK), 0),
}


@pytest.mark.parametrize("name", TAGGED_FACTORS)
def test_values_other_than_the_tag_are_data(load_study, name):
    values, tag = TAGGED_FACTORS[name]
    save_raster("tagged.tif", np.where(STRIP, tag, values), nodata=tag)
    for keys in "", "nodata = []":
        assert np.array_equal(load_study(factor="tagged.tif", keys=keys).valid_mask, ~STRIP)


@pytest.mark.parametrize(("nodata", "nodata_mask"), [(65535, STRIP), (0, COLLAR)])
def test_second_nodata_value_beside_a_tag_is_rejected(load_study, nodata, nodata_mask):
    save_raster("tagged.tif", np.where(nodata_mask, nodata, 700 + 60 * RAIN), nodata=-9999)
    with pytest.raises(InputError, match=f"tagged.tif: the value {nodata} .*nodata = "):
        load_study(factor="tagged.tif")
    assert np.array_equal(load_study(factor="tagged.tif", keys=f"nodata = {nodata}").valid_mask, ~nodata_mask)
    assert load_study(factor="tagged.tif", keys="nodata = []").valid_mask.all()


ROW_GRADIENT, COLUMN_GRADIENT = np.gradient(HILLS)
ASPECT = np.degrees(np.arctan2(-COLUMN_GRADIENT, ROW_GRADIENT)) % 360


@pytest.mark.parametrize("name", ["f", "aspect"])
def test_declared_numeric_kind_is_never_circular(load_study, name):
    save_raster("a.tif", ASPECT)
    layers = load_study(study_text=f'[factors]\n{name} = {{ path = "a.tif", kind = "numeric" }}')
    assert FactorStack(layers).factors[name].kind == "numeric"


def test_quantity_with_clear_cuts_is_not_circular(load_study):
    volume = np.where((COLUMNS > 60) & (ROWS % 8 < 4), 0, 355 * COLUMNS / 69 + ROWS / 20)
    assert not load_study(factor=volume).factors["f"].circular


@pytest.mark.parametrize("has_dem", [True, False])
def test_aspect_nodata_is_flat_only_on_flat_terrain(load_study, tmp_path, has_dem):
    is_flat, is_gap = ROWS > 45, (ROWS < 20) & (COLUMNS < 20)
    save_raster("dem.tif", np.float32(500 + 10 * np.maximum(45 - ROWS, 0)))
    save_raster("slope.tif", np.where(is_flat, 0, 18.4))
    save_raster("a.tif", np.where(is_flat | is_gap, -9999, ASPECT), nodata=-9999)
    terrain = 'dem = "dem.tif"\n[factors]' if has_dem else '[factors]\nslope = "slope.tif"'
    (tmp_path / "study.toml").write_text(f'{terrain}\nfacing = "a.tif"')
    layers = load_layers(read_study(tmp_path))
    assert np.array_equal(layers.valid_mask, ~is_gap)
    assert np.array_equal(layers.factors["facing"].values == -1, is_flat)


@pytest.mark.parametrize("dtype", ["u2", "i2", "i4", "f4", "f8"])
def test_alpha_band_masks_cells(load_study, dtype):
    save_bands("a.tif", np.array([HILLS, 255 * ~COLLAR], dtype), colorinterp=[ColorInterp.gray, ColorInterp.alpha])
    assert np.array_equal(load_study('"a.tif"').valid_mask, ~COLLAR)


@pytest.mark.parametrize(
    ("driver", "extension"),
    [("ENVI", "bil"), ("ENVI", "dat"), ("EHdr", "flt"), ("SAGA", "sdat"), ("RST", "rst"), ("GSBG", "grd")]
    + [("GS7BG", "grd"), ("netCDF", "nc"), ("AAIGrid", "asc"), ("HFA", "img")],
)
def test_truncated_raster_is_rejected(load_study, tmp_path, driver, extension):
    load_study(HILLS[:, :60])  # GDAL's GS7BG writer fails on a raster that is not square
    rasterio.shutil.copy("dem.tif", path := tmp_path / f"cut.{extension}", driver=driver)
    assert load_study(f'"{path.name}"', study_text=f'crs = "{CRS}"').valid_mask.all()
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 5])
    with pytest.raises(InputError, match=f"{path.name}: .*(truncated|cannot be read)"):
        load_study(f'"{path.name}"', study_text=f'crs = "{CRS}"')


@pytest.mark.parametrize(("unit", "metres"), [("ft", 0.3048), ("dm", 0.1)])
def test_undeclared_vertical_unit_is_rejected(load_study, unit, metres):
    with pytest.raises(InputError, match='dem.tif: the median slope is .*unit = "ft"'):
        load_study((HILLS - 700) / metres)
    np.testing.assert_allclose(load_study(f'{{ path = "dem.tif", unit = "{unit}" }}').elevation, HILLS - 700, rtol=1e-6)
    assert load_study('{ path = "dem.tif", unit = "m" }').valid_mask.all()


def test_attribute_table_or_colormap_implies_categorical(load_study, tmp_path):
    assert isinstance(load_study(factor=CODES).factors["f"], NumericLayer)
    table = pd.DataFrame({"VALUE": range(42), "COUNT": 1, "ROCK": [f"岩{code}" for code in range(42)]})

    def load_with_attribute_table(columns, values, keys=""):
        save_raster("f.tif", values)
        pyogrio.write_dataframe(table[columns], "t.dbf", driver="ESRI Shapefile", encoding="gbk")
        (tmp_path / "t.dbf").replace("f.tif.vat.dbf")
        return load_study(factor="f.tif", keys=keys).factors["f"]

    assert load_with_attribute_table(["VALUE", "ROCK"], CODES, 'encoding = "gbk"').names["41"] == "岩41"
    assert len(load_with_attribute_table(["VALUE", "COUNT"], CODES).labels) == 42
    assert isinstance(load_with_attribute_table(["VALUE", "COUNT"], HILLS.astype("i2")), NumericLayer)
    assert isinstance(
        load_with_attribute_table(["VALUE", "COUNT"], np.int16(1400 + ROWS // 10 * 7 + COLUMNS // 10)), NumericLayer
    )
    assert isinstance(load_with_attribute_table(["VALUE", "ROCK"], CODES, 'kind = "numeric"'), NumericLayer)
    save_raster("coloured.tif", CODES)
    with rasterio.open("coloured.tif", "r+") as file:
        file.write_colormap(1, {code: (code, 0, 0) for code in range(42)})
    assert isinstance(load_study(factor="coloured.tif").factors["f"], CategoricalLayer)


def test_names_label_classes(load_study):
    layers = load_study(factor=np.where(STRIP, 255, ROCK), keys='names = { 1 = "granite", 255 = "冰川" }')
    assert FactorStack(layers).factors["f"].classes == ("granite", "2", "3", "冰川")
    with pytest.raises(InputError, match="no key of `names` matches a class"):
        load_study(factor=ROCK, keys='names = { granite = "1" }')


@pytest.mark.parametrize(("period", "keys"), [(360, ""), (360, 'kind = "circular"'), (2 * np.pi, "")])
def test_aspect_is_resampled_as_circular(load_study, period, keys):
    rows, columns = (np.indices((180, 210)) + 0.5) / 3
    fine = np.arctan2(columns - 35.5, 30.5 - rows) / (2 * np.pi) % 1 * period
    save_raster("fine.tif", np.where(rows > 57, -1, fine), transform=TRANSFORM @ Affine.scale(1 / 3))
    layers = load_study(factor="fine.tif", keys=keys)
    actual, expected = layers.factors["f"].values, np.degrees(np.arctan2(COLUMNS - 35, 30 - ROWS))
    is_compared = (np.hypot(COLUMNS - 35, ROWS - 30) > 2) & (ROWS < 57)
    assert np.abs((actual - expected + 180) % 360 - 180)[is_compared].max() < 1
    assert (actual[57:] == -1).all()
    assert FactorStack(layers).factors["f"].kind == "circular"


def test_where_applies_only_to_inventory_rasters(load_study, tmp_path):
    save_raster("marks.tif", np.uint8(1 + ((ROWS % 9 == 0) & (COLUMNS % 9 == 0))))
    load_study(study_text='inventory = { path = "marks.tif", where = "value = 2" }')
    check = check_study(tmp_path)
    assert not check.problems
    assert check.table.loc["inventory", "values"].startswith("56 used")
    with pytest.raises(InputError, match="marks.tif: `where` can filter a raster only if"):
        load_study(factor="marks.tif", keys='where = "value = 2"')


def test_distance_raster_is_used_unchanged(load_study):
    distances = np.float32(30 * np.abs(COLUMNS - 10))
    assert np.array_equal(load_study(factor=distances, keys='kind = "distance"').factors["f"].values, distances)
    with pytest.raises(InputError, match='f.tif: .*kind = "numeric"'):
        load_study(factor=1 + distances // 500, keys='kind = "distance"')
    numbered_roads = np.where(COLUMNS == 10, ROWS + 1, np.nan)
    assert isinstance(load_study(factor=numbered_roads, keys='kind = "distance"').factors["f"], FeatureLayer)


@pytest.mark.parametrize("keys", ["", "band = 1", 'band = 1, kind = "categorical"'])
def test_rgb_image_is_rejected(load_study, keys):
    save_bands("map.tif", np.array([ROCK // 2, ROCK, ROCK * 2]))
    with pytest.raises(InputError, match="map.tif: the raster is an RGB image.*raw data"):
        load_study(factor="map.tif", keys=keys)
    assert load_study(factor="map.tif", keys='band = "blue"').factors["f"].labels == ("2", "4", "6")


def build_geographic_transform(west, north=-17):
    return Affine(0.0005, 0, west, 0, -0.0005, north)


def assert_ramp(layers):
    """The factor is the degrees east of the grid's middle, plus those north of the equator."""
    x, y = layers.grid.get_cell_centers(np.arange(HILLS.size))
    longitude, latitude = Transformer.from_crs(layers.grid.crs, 4326, always_xy=True).transform(x, y)
    expected = (longitude - layers.grid.center_lonlat[0] + 180) % 360 - 180 + 2 * latitude
    np.testing.assert_allclose(layers.factors["f"].values[:, :].ravel(), expected, atol=2e-3)


@pytest.mark.parametrize("order", [("lon", "lat"), ("lat", "lon")])
@pytest.mark.parametrize(("longitude_offset", "step"), [(0, 1), (360, 1), (360, -1)])
def test_netcdf_axis_order_invariance(load_study, order, longitude_offset, step):
    save_raster("dem.tif", HILLS, "EPSG:4326", build_geographic_transform(-70))
    axes = {"lon": np.arange(-72.0, -66), "lat": np.arange(-20.0, -14)[::step]}
    values = axes["lon"][:, None] + 70 - 0.0175 + 2 * axes["lat"]
    with netcdf_file("rain.nc", "w") as file:
        for name, units in {"lon": "degrees_east", "lat": "degrees_north"}.items():
            file.createDimension(name, 6)
            variable = file.createVariable(name, "d", [name])
            variable[:] = axes[name] + longitude_offset * (name == "lon")
            variable.units = units
        file.createVariable("rain", "d", order)[:] = values if order[0] == "lon" else values.T
    assert_ramp(load_study('"dem.tif"', "rain.nc", 'crs = "EPSG:4326"'))


@pytest.mark.parametrize("west", [-180, 0])
@pytest.mark.parametrize(
    ("center_longitude", "crs"), [(180, 4326), (0, 4326), (290, 4326), (180, 32760), (0, 32731), (290, 32719)]
)
def test_longitude_convention_invariance(load_study, west, center_longitude, crs):
    x, y = Transformer.from_crs(4326, crs, always_xy=True).transform(center_longitude, -17)
    transform = (
        build_geographic_transform(center_longitude - 0.0175) if crs == 4326 else Affine(30, 0, x - 1050, 0, -30, y)
    )
    save_raster("dem.tif", HILLS, f"EPSG:{crs}", transform)
    longitude, latitude = np.meshgrid(west + np.arange(360) + 0.5, -12.5 - np.arange(10))
    ramp = (longitude - center_longitude + 180) % 360 - 180 + 2 * latitude
    save_raster("world.tif", ramp, "EPSG:4326", Affine(1, 0, west, 0, -1, -12))
    landslides = build_points([75, 130, 4100], transform=transform, crs=crs).to_crs(4326).get_coordinates()
    landslides.assign(x=(landslides.x - west) % 360 + west).set_axis(["lon", "lat"], axis=1).to_csv("slides.csv")
    layers = load_study('"dem.tif"', "world.tif", study_text='inventory = "slides.csv"')
    assert_ramp(layers)
    assert read_inventory(layers.study.inventory, layers).landslides.cell.tolist() == [75, 130, 4100]
    save_raster("world.tif", np.ones(ramp.shape), "EPSG:4326", Affine(1, 0, west, 0, -1, -12))
    amounts = build_exposure_table(layers.study.factors, layers.grid, np.ones(SHAPE, "u1")).amount
    assert amounts.sum() == pytest.approx(3600)
    assert amounts[0] == pytest.approx(layers.area_km2 / 11_790, rel=0.02)


def test_tiles_on_both_sides_of_the_antimeridian(load_study):
    save_raster("e179.tif", HILLS[:, :40], "EPSG:4326", build_geographic_transform(179.98))
    save_raster("w180.tif", HILLS[:, 40:], "EPSG:4326", build_geographic_transform(-180))
    assert np.array_equal(load_study('"[ew]1*.tif"').elevation, HILLS)


def build_projected_transform(crs, longitude, latitude):
    x, y = Transformer.from_crs(4326, crs, always_xy=True).transform(longitude, latitude)
    return Affine(30, 0, round(x), 0, -30, round(y))


@pytest.mark.parametrize(
    ("crs", "utm", "location"), [(3828, 32651, (121, 24)), (2360, 32648, (107, 33)), (4214, 32648, (107, 33))]
)
def test_unknown_datum_shift_is_rejected(load_study, crs, utm, location):
    save_raster("dem.tif", HILLS, f"EPSG:{utm}", transform := build_projected_transform(utm, *location))
    build_points([75], transform=transform, crs=utm).to_crs(crs).to_file("a.gpkg")
    save_raster(
        "a.tif",
        RAIN,
        f"EPSG:{crs}",
        build_geographic_transform(*location) if crs == 4214 else build_projected_transform(crs, *location),
    )
    for name in "a.gpkg", "a.tif":
        with pytest.raises(InputError, match=f'{name}: no shift is known.*shift = "none"'):
            load_study('"dem.tif"', name)
    (point,) = load_study('"dem.tif"', "a.gpkg", 'shift = "none"').factors["f"].geometries
    assert point.coords[0] == pytest.approx(transform @ (5.5, 1.5), abs=0.01)


@pytest.mark.parametrize(
    ("crs", "utm", "location", "keys"),
    [
        (31277, 32634, (21, 44), ""),
        (31277, 32634, (21.4, 42), ""),
        (27700, 32630, (-3, 53), ""),
        (4545, 32648, (107, 33), ""),  # CGCS2000 needs no shift
        (3828, 32651, (121, 24), "shift = [-752, -358, -179]"),
        (2360, 32648, (107, 33), "shift = [100, 60, -20, 1, -2, 3, 4]"),
    ],
)
def test_rasters_and_vectors_use_the_same_datum_transformation(load_study, crs, utm, location, keys):
    save_raster("dem.tif", HILLS, f"EPSG:{utm}", transform := build_projected_transform(utm, *location))
    source_transform = build_projected_transform(crs, *location) @ Affine.translation(-70, -70)
    x, y = Transformer.from_crs(utm, crs, always_xy=True).transform(*transform @ (35, 30))
    gpd.GeoSeries.from_xy([x], [y], crs=crs).to_file("a.gpkg")
    (point,) = load_study('"dem.tif"', "a.gpkg", keys).factors["f"].geometries
    east, north = source_transform @ tuple(np.indices((200, 200))[::-1] + 0.5)
    save_raster("a.tif", np.hypot(east - x, north - y), f"EPSG:{crs}", source_transform)
    layers = load_study('"dem.tif"', "a.tif", keys)
    expected = shapely.distance(point, shapely.points(*layers.grid.get_cell_centers(np.arange(HILLS.size))))
    np.testing.assert_allclose(layers.factors["f"].values[:, :].ravel()[expected > 90], expected[expected > 90], atol=4)
    if crs == 3828:  # PROJ's transformation through TWD97
        expected_point = gpd.read_file("a.gpkg").to_crs(3826).to_crs(utm).geometry[0]
        assert point.distance(expected_point) < 15


@pytest.fixture
def server():
    """The URL of a local HTTP server, and the list of requests that it receives."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{http_server.server_port}", requests
        http_server.shutdown()


def build_vrt(band, root=""):
    georeference = f"<SRS>{CRS}</SRS><GeoTransform>{str(TRANSFORM.to_gdal())[1:-1]}</GeoTransform>"
    return f'<VRTDataset rasterXSize="70" rasterYSize="60" {root}>{georeference}{band}</VRTDataset>'


def build_source_vrt(name):
    source = f'<SimpleSource><SourceFilename relativeToVRT="1">{name}</SourceFilename></SimpleSource>'
    return build_vrt(f'<VRTRasterBand dataType="Float32">{source}</VRTRasterBand>')


RAW = '<VRTRasterBand subClass="VRTRawRasterBand"><SourceFilename>private.txt</SourceFilename></VRTRasterBand>'
WMS = '<GDAL_WMS><Service name="TiledWMS"><ServerUrl>URL/</ServerUrl></Service></GDAL_WMS>'
LINKED_CRS = '{"type": "FeatureCollection", "crs": {"type": "link", "properties": {"href": "URL/c"}}, "features": []}'
VECTOR_VRT = (
    '<OGRVRTDataSource><OGRVRTLayer name="a"><SrcDataSource>{}</SrcDataSource></OGRVRTLayer></OGRVRTDataSource>'
)
OVERVIEWS = '<PAMDataset><Metadata domain="OVERVIEWS"><MDI key="OVERVIEW_FILE">URL/</MDI></Metadata></PAMDataset>'
EXTERNAL_REFERENCES = {
    "a server": {"a.vrt": build_source_vrt("/vsicurl/URL/a.tif")},
    "named as a GeoTIFF": {"a.tif": build_source_vrt("URL/a.tif")},
    "through another": {"a.tif": build_source_vrt("b.vrt"), "b.vrt": build_source_vrt("URL/a.tif")},
    "an attribute": {"a.tif": build_vrt('<VRTRasterBand><SimpleSource sourcefilename="URL/a.tif"/></VRTRasterBand>')},
    "raw bytes": {"a.tif": build_vrt(RAW)},
    "no map": {"a.vrt": build_source_vrt("private.txt")},
    "a web service": {"a.tif": WMS},
    "a web service as a source": {"a.tif": build_source_vrt("b.tif"), "b.tif": WMS},
    "a mask": {"f.tif": None, "f.tif.msk": build_source_vrt("URL/a.tif")},
    "overviews": {"f.tif": None, "f.tif.aux.xml": OVERVIEWS},
    "shapes": {"a.vrt": VECTOR_VRT.format("URL/a.geojson")},
    "shapes named as GeoJSON": {"a.geojson": VECTOR_VRT.format("URL/a.geojson")},
    "a linked crs": {"a.geojson": LINKED_CRS},
}


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("case", EXTERNAL_REFERENCES)
def test_external_reference_is_rejected(load_study, tmp_path, server, case, zipped):
    url, requests = server
    load_study(factor=RAIN)
    (tmp_path / "private.txt").write_text("a secret " * 500)
    for name, text in EXTERNAL_REFERENCES[case].items():
        if text:
            (tmp_path / name).write_text(text.replace("URL", url))
    name = next(iter(EXTERNAL_REFERENCES[case]))
    if zipped:
        with zipfile.ZipFile("a.zip", "w") as archive:
            for member in EXTERNAL_REFERENCES[case]:
                archive.write(member)
    with pytest.raises(InputError):
        load_study(factor="a.zip" if zipped else name, keys=f'layer = "{name[0]}"' if zipped else "")
    assert check_study(tmp_path).problems
    (tmp_path / "study.toml").unlink()
    assert not read_study(draft_study(tmp_path)).factors.keys() & {name[0]}
    assert not requests


def test_local_vrt_is_read_and_its_sources_are_inputs(load_study, tmp_path):
    load_study(factor=RAIN)
    (tmp_path / "inner.vrt").write_text(build_source_vrt("f.tif"))
    (tmp_path / "outer.tif").write_text(build_source_vrt("inner.vrt"))
    with rasterio.open("f.tif") as file, rasterio.vrt.WarpedVRT(file) as warped:
        rasterio.shutil.copy(warped, "warped.vrt", driver="VRT")
    for name in "outer.tif", "warped.vrt":
        layers = load_study(factor=name)
        assert np.array_equal(layers.factors["f"].values, RAIN)
        assert tmp_path / "f.tif" in layers.study.list_files()


def save_arcgis_grid(directory, values):
    """The old binary format, which GDAL reads but does not write: floats, in one uncompressed tile."""
    directory.mkdir()
    height, width = values.shape
    header = b"GRID1.2".ljust(16, b"\0") + struct.pack(">2i", 2, 1)
    header = header.ljust(256, b"\0") + struct.pack(">4d5i", 30, 30, 0, 0, 1, 1, width, 1, height)
    magic_bytes = b"\0\0\x27\x0a\xff\xff\xfc\x14".ljust(24, b"\0")
    files = {
        "hdr": header,
        "dblbnd": struct.pack(">4d", *TRANSFORM @ (0, height), *TRANSFORM @ (width, 0)),
        "sta": struct.pack(">4d", values.min(), values.max(), values.mean(), values.std()),
        "w001001x": (magic_bytes + struct.pack(">i", 54)).ljust(100, b"\0") + struct.pack(">2i", 50, 2 * values.size),
        "w001001": magic_bytes.ljust(100, b"\0") + struct.pack(">H", 2 * values.size) + values.astype(">f4").tobytes(),
        "prj": b"Projection UTM\nZone 43\nDatum WGS84\nUnits METERS\nParameters\n",
    }
    for name, content in files.items():
        (directory / f"{name}.adf").write_bytes(content)


def test_draft_detects_terrain_and_boundaries_by_content(tmp_path):
    save_arcgis_grid(tmp_path / "elevation", HILLS)
    row_gradient, column_gradient = np.gradient(HILLS, 30)
    images = {
        "filled": np.maximum(HILLS, 930),
        "уклон": np.degrees(np.arctan(np.hypot(row_gradient, column_gradient))),
        "wet": RAIN,
    }
    for name, image in (images | {"facing": np.degrees(np.arctan2(-column_gradient, row_gradient)) % 360}).items():
        save_raster(tmp_path / f"{name}.tif", image)
    ring = shapely.Point(TRANSFORM @ (35, 30)).buffer(800)
    for name, shape in {
        "grenze": shapely.LineString(ring.exterior),
        "gebiet": ring,
        "roads": shapely.LineString(ring.exterior.coords[:9]),
    }.items():
        gpd.GeoSeries([shape], crs=CRS).to_file(tmp_path / f"{name}.shp")
    build_points([75, 130]).to_file(tmp_path / "slides.gpkg")
    study = read_study(draft_study(tmp_path))
    assert study.factors.keys() == {"wet", "roads"}
    assert '# area = "gebiet.shp"' in study.path.read_text("utf-8")
    assert np.array_equal(load_layers(study).elevation, HILLS)
    assert tmp_path / "elevation" / "w001001.adf" in study.list_files()


def classify_quantiles(values, class_count):
    return np.float32(1 + np.digitize(values, np.quantile(values, np.arange(1, class_count) / class_count)))


NOT_DEMS = {
    "map_25m": classify_quantiles(simulate_field(4, 8), 35),
    "elevation_reclass": classify_quantiles(HILLS, 5),
    "elevation_5": classify_quantiles(HILLS, 5),
    "dem_classes": classify_quantiles(HILLS, 40),
    "tree_height": 20 + 4 * RAIN,
    "layer7": 1400 + ROWS + COLUMNS / 3,
    "layer8": np.degrees(np.arctan(np.hypot(ROW_GRADIENT, COLUMN_GRADIENT) / 30)),
    "layer9": 30 * np.hypot(ROWS - 10, COLUMNS - 20),
}


@pytest.mark.parametrize("name", NOT_DEMS)
def test_draft_has_no_dem_without_one(tmp_path, name):
    save_raster(tmp_path / f"{name}.tif", NOT_DEMS[name])
    assert read_study(draft_study(tmp_path)).dem is None


def test_draft_finds_an_unnamed_dem_beside_class_codes(tmp_path):
    save_raster(tmp_path / "valley.tif", HILLS)
    save_raster(tmp_path / "map_25m.tif", NOT_DEMS["map_25m"])
    assert read_study(draft_study(tmp_path)).dem.path.name == "valley.tif"
