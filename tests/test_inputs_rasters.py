"""Raster formats: each variant gives the reference values, or an `InputError` that names the cause."""

import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from affine import Affine
from pyproj import CRS, Transformer
from rasterio.warp import Resampling, reproject

from landslide_lsm.config.study import read_study
from landslide_lsm.data.factor_layers import CategoricalLayer, NumericLayer
from landslide_lsm.data.layers import load_layers
from landslide_lsm.errors import InputError
from landslide_lsm.io import rasters, resampling
from landslide_lsm.runtime import running_on

UTM = Affine(30, 0, 400_000, 0, -30, 3_800_000)
ELEVATIONS = (500 + np.random.default_rng(0).integers(0, 4, (24, 30)) + np.arange(24)[:, None] * 3).astype("f4")
ROCKS = (np.arange(24)[:, None] // 5 + np.arange(30) // 12).astype("u1")


@pytest.fixture
def write_raster(tmp_path):
    def write_raster(name, values, transform=UTM, crs="EPSG:32643", options=None, **attributes):
        bands = values.reshape(-1, *values.shape[-2:])
        size = {"count": len(bands), "height": bands.shape[1], "width": bands.shape[2], "dtype": bands.dtype}
        with rasterio.open(tmp_path / name, "w", crs=crs, transform=transform, **size, **options or {}) as file:
            for key, value in attributes.items():
                setattr(file, key, value)
            file.write(bands)

    write_raster("dem.tif", ELEVATIONS)
    return write_raster


@pytest.fixture
def load_study(tmp_path):
    def load_study(dem='"dem.tif"', factor=None, study_text=""):
        text = (f"dem = {dem}\n" if dem else "") + study_text + (f"\n[factors]\nf = {factor}" if factor else "")
        (tmp_path / "study.toml").write_text(text, encoding="utf-8")
        return load_layers(read_study(tmp_path))

    return load_study


def assert_expected_dem(layers):
    np.testing.assert_allclose(layers.elevation, ELEVATIONS, rtol=1e-6)
    assert layers.grid.transform.almost_equals(UTM)
    assert layers.grid.crs.to_epsg() == 32643


def decode_class_labels(classes):
    return np.append(np.array(classes.labels, float), np.nan).take(classes.codes, mode="clip")


@pytest.mark.parametrize(
    ("name", "driver"),
    [("a.asc", "AAIGrid"), ("a.txt", "AAIGrid"), ("a.img", "HFA"), ("a.sdat", "SAGA"), ("a.bil", "EHdr")]
    + [("a.nc", "netCDF"), ("a.gpkg", "GPKG"), ("a.vrt", "VRT"), ("高程 [é].TIF", "GTiff")],
)
def test_raster_formats(write_raster, load_study, tmp_path, name, driver):
    rasterio.shutil.copy(tmp_path / "dem.tif", tmp_path / name, driver=driver)
    assert_expected_dem(load_study(f'"{name}"'))


def test_zipped_raster(write_raster, load_study, tmp_path):
    with zipfile.ZipFile(tmp_path / "dem.zip", "w") as archive:
        archive.write(tmp_path / "dem.tif", "download/dem.tif")
    assert_expected_dem(load_study('"dem.zip"'))


def test_geopackage_raster_selection(write_raster, load_study):
    for table, values in {"other": ELEVATIONS + 1, "heights": ELEVATIONS}.items():
        write_raster("both.gpkg", values, options={"driver": "GPKG", "RASTER_TABLE": table, "APPEND_SUBDATASET": "YES"})
    assert_expected_dem(load_study('{ path = "both.gpkg", layer = "heights" }'))
    with pytest.raises(InputError, match="more than one raster.*'heights'"):
        load_study('"both.gpkg"')


def test_band_selection(write_raster, load_study):
    write_raster("stack.tif", np.stack([ELEVATIONS * 0, ELEVATIONS]), descriptions=["slope", "height"])
    assert_expected_dem(load_study('{ path = "stack.tif", band = 2 }'))
    assert_expected_dem(load_study('{ path = "stack.tif", band = "height" }'))
    with pytest.raises(InputError, match="2 bands.*'slope', 'height'"):
        load_study('"stack.tif"')


def test_scale_and_offset_apply_after_nodata(write_raster, load_study):
    packed = ((ELEVATIONS - 100) * 10).astype("u2")
    packed[0, 0] = 65535
    write_raster("packed.tif", packed, scales=[0.1], offsets=[100], nodata=65535)
    np.testing.assert_allclose(load_study('"packed.tif"').elevation, np.where(packed == 65535, np.nan, ELEVATIONS))


def test_south_up_raster(write_raster, load_study):
    write_raster("flipped.tif", ELEVATIONS[::-1], UTM @ Affine(1, 0, 0, 0, -1, 24))
    assert_expected_dem(load_study('"flipped.tif"'))
    np.testing.assert_array_equal(load_study(factor='"flipped.tif"').factors["f"].values, ELEVATIONS)


def test_rotated_dem_is_rejected_and_rotated_factor_is_resampled(write_raster, load_study):
    rotated_transform = UTM @ Affine.translation(-20, -20) @ Affine.rotation(10)
    columns, rows = np.meshgrid(np.arange(80) + 0.5, np.arange(80) + 0.5)
    write_raster("turned.tif", (rotated_transform @ (columns, rows))[0] - 400_000, rotated_transform)
    with pytest.raises(InputError, match="rotated.*gdalwarp"):
        load_study('"turned.tif"')
    np.testing.assert_allclose(
        load_study(factor='"turned.tif"').factors["f"].values[7], np.arange(15, 900, 30), atol=0.01
    )


def test_overlapping_tiles_are_mosaicked(write_raster, load_study):
    for top, bottom in [(0, 13), (12, 24)]:
        for left in (0, 15):
            write_raster(
                f"n{top}e{left}.tif", ELEVATIONS[top:bottom, left : left + 15], UTM @ Affine.translation(left, top)
            )
    layers = load_study('"n*.tif"')
    assert_expected_dem(layers)
    assert len(layers.study.list_files()) == 5
    write_raster("n9.tif", ELEVATIONS, UTM @ Affine.translation(30.5, 0))
    with pytest.raises(InputError, match="n9.tif are not on one grid"):
        load_study('"n*.tif"')


@pytest.mark.parametrize(
    ("dtype", "nodata", "tag"),
    [("f4", np.nan, None), ("f4", -9999, None), ("i2", -9999, None), ("i2", -32768, None), ("f4", -9999, -1)]
    + [("f4", np.finfo("f4").min, None), ("f8", np.finfo("f8").min, None), ("f4", np.finfo("f4").min, -3.4e38)]
    + [("f4", -999.9, -999.9), ("i2", 0, 0)],
)
def test_nodata_values(write_raster, load_study, dtype, nodata, tag):
    values = ELEVATIONS.astype(dtype)
    values[3, 4] = nodata
    write_raster("holed.tif", values, nodata=tag)
    for layers in load_study('"holed.tif"'), load_study(factor='"holed.tif"'):
        assert np.argwhere(~layers.valid_mask).tolist() == [[3, 4]]


def test_nodata_tag_outside_float32_range(write_raster, load_study, tmp_path):
    write_raster("holed.tif", np.where(ROCKS == 0, np.finfo("f4").min, ELEVATIONS))
    tag = '<PAMRasterBand band="1"><NoDataValue>-1.7976931348623157e+308</NoDataValue></PAMRasterBand>'
    (tmp_path / "holed.tif.aux.xml").write_text(f"<PAMDataset>{tag}</PAMDataset>")
    assert np.array_equal(load_study('"holed.tif"').valid_mask, ROCKS != 0)


def test_mask_band(write_raster, load_study, tmp_path):
    with rasterio.open(tmp_path / "dem.tif", "r+") as file:
        file.write_mask(ROCKS != 1)
    assert np.array_equal(load_study().valid_mask, ROCKS != 1)


def test_zero_is_nodata_only_when_declared(write_raster, load_study):
    write_raster("rocks.tif", ROCKS)
    assert load_study(factor='"rocks.tif"').valid_mask.all()
    layers = load_study(factor='{ path = "rocks.tif", nodata = 0 }')
    assert np.array_equal(layers.valid_mask, ROCKS != 0)
    assert layers.nodata_km2["f"] == pytest.approx(60 * 900e-6)
    assert "8.3% of the area" in layers.notes[-1]
    write_raster("tagged.tif", ROCKS, nodata=0)
    assert np.array_equal(load_study(factor='{ path = "tagged.tif", nodata = 2 }').valid_mask, ~np.isin(ROCKS, [0, 2]))
    assert np.array_equal(load_study(factor='{ path = "tagged.tif", nodata = [] }').valid_mask, ROCKS != 0)
    assert load_study(factor='{ path = "tagged.tif", nodata_tag = false }').valid_mask.all()


def test_impossible_elevations_are_rejected(write_raster, load_study):
    write_raster("high.tif", ELEVATIONS + 9000)
    with pytest.raises(InputError, match="to 9572 m.*nodata"):
        load_study('"high.tif"')


@pytest.mark.parametrize(
    ("crs", "transform", "size_m"),
    [
        ("EPSG:4326", Affine(1 / 3600, 0, 10, 0, -1 / 3600, 60), (30.95, 15.5)),
        ("EPSG:3857", Affine(30, 0, 1_113_195, 0, -30, 8_399_738), (15.01, 15.04)),
        ("EPSG:32643+3855", UTM, (30, 30)),
    ],
)
def test_dem_keeps_its_grid_and_has_geodesic_cell_size(write_raster, load_study, crs, transform, size_m):
    write_raster("a.tif", ELEVATIONS, transform, crs)
    layers = load_study('"a.tif"')
    assert np.array_equal(layers.elevation, ELEVATIONS)
    assert len(layers.grid.crs.axis_info) == 2
    np.testing.assert_allclose(np.array(layers.grid.cell_size_m)[:, 0], size_m, atol=0.01)


def test_elevations_in_feet(write_raster, load_study):
    transform, feet = Affine(100, 0, 6e6, 0, -100, 2.1e6), ELEVATIONS / np.float32(1200 / 3937)
    write_raster("bare.tif", feet, transform, "EPSG:2227")
    write_raster("compound.tif", feet, transform, "EPSG:2227+6360")
    write_raster("band.tif", feet, transform, "EPSG:2227", units=["US survey foot"])
    write_raster("metres.tif", ELEVATIONS, transform, "EPSG:2227+5703")
    for dem in ['{ path = "bare.tif", unit = "us-ft" }', '"compound.tif"', '"band.tif"', '"metres.tif"']:
        np.testing.assert_allclose(load_study(dem).elevation, ELEVATIONS, rtol=1e-6)
    with pytest.raises(InputError, match="unit of its heights"):
        load_study('"bare.tif"')


def test_crs_precedence(write_raster, load_study):
    write_raster("none.tif", ELEVATIONS, crs=None)
    write_raster("wrong.tif", ELEVATIONS, crs="EPSG:32644")
    assert_expected_dem(load_study('"none.tif"', study_text='crs = "EPSG:32643"'))
    assert_expected_dem(load_study('{ path = "wrong.tif", crs = "EPSG:32643" }'))
    assert_expected_dem(load_study(study_text='crs = "EPSG:32644"'))
    with pytest.raises(InputError, match="names no coordinate system"):
        load_study('"none.tif"')
    with pytest.raises(InputError, match="not degrees"):
        load_study('"none.tif"', study_text="crs = 4326")
    with pytest.raises(InputError, match="wrong.tif: the layer has no data in the study area"):
        load_study(factor='"wrong.tif"')


def test_aligned_layer_is_copied_exactly(write_raster, load_study):
    """The layer is larger than the grid, its origin is rounded, and its CRS is ESRI WKT."""
    values = np.random.default_rng(1).random((40, 40), "f4")
    write_raster("a.tif", values, UTM @ Affine.translation(-3.0001, -5), CRS(32643).to_wkt("WKT1_ESRI"))
    assert np.array_equal(load_study(factor='"a.tif"').factors["f"].values, values[5:29, 3:33])


@pytest.mark.parametrize(
    ("crs", "step"), [("EPSG:4326", 1e-3), ("EPSG:4326", 5e-5), ("EPSG:3857", 40), ("EPSG:24313", 20)]
)
def test_reprojection_is_window_size_invariant(write_raster, load_study, monkeypatch, crs, step):
    to_utm = Transformer.from_crs(crs, 32643, always_xy=True)
    x, y = to_utm.transform(400_450, 3_799_640, direction="INVERSE")
    transform = Affine(step, 0, x - 150 * step, 0, -step, y + 150 * step)
    east, north = to_utm.transform(*(transform @ np.meshgrid(np.arange(300) + 0.5, np.arange(300) + 0.5)))
    write_raster("ramp.tif", east - 400_000 + 2 * (3_800_000 - north), transform, crs)
    expected = np.arange(15, 900, 30) + 2 * np.arange(15, 720, 30)[:, None]
    for window_cells in (2048, 16):
        monkeypatch.setattr(resampling, "SOURCE_WINDOW_SIZE", window_cells)
        np.testing.assert_allclose(load_study(factor='"ramp.tif"').factors["f"].values, expected, atol=1)


@pytest.mark.parametrize("class_count", [6, 400])
def test_categorical_resampling_uses_mode_and_keeps_long_codes(write_raster, load_study, class_count):
    codes = 20_100_001 + np.arange(720, dtype="i4").reshape(24, 30) % class_count
    fine = codes.repeat(3, axis=0).repeat(3, axis=1)
    fine[1::3, 1::3] = 7  # the nearest cell, and a minority
    write_raster("fine.tif", fine, UTM @ Affine.scale(1 / 3))
    assert np.array_equal(
        decode_class_labels(load_study(factor='{ path = "fine.tif", kind = "categorical" }').factors["f"]), codes
    )


def test_strip_size_and_worker_invariance(write_raster, load_study, monkeypatch):
    codes = np.where(ROCKS == 2, np.nan, np.arange(720).reshape(24, 30) // 2).astype("f4")
    write_raster("many.tif", codes, options={"blockysize": 1})
    monkeypatch.setattr(rasters, "CHUNK_CELL_COUNT", 60)
    for workers in (1, 3):
        with running_on(workers=workers):
            layers = load_study(factor='{ path = "many.tif", kind = "categorical" }')
        assert_expected_dem(layers)
        np.testing.assert_array_equal(decode_class_labels(layers.factors["f"]), codes)


@pytest.mark.parametrize(
    ("distinct_count", "step", "kind"), [(30, 1, CategoricalLayer), (31, 1, NumericLayer), (4, 0.5, NumericLayer)]
)
def test_few_integer_values_imply_categorical(write_raster, load_study, distinct_count, step, kind):
    write_raster("a.tif", (np.arange(720).reshape(24, 30) % distinct_count * step).astype("f4"))
    layers = load_study(factor='"a.tif"')
    assert isinstance(layers.factors["f"], kind)
    assert bool(layers.notes) == (kind is CategoricalLayer)
    assert isinstance(load_study(factor='{ path = "a.tif", kind = "numeric" }').factors["f"], NumericLayer)


def test_too_many_classes_are_rejected(write_raster, load_study):
    write_raster("a.tif", np.arange(2880, dtype="i4").reshape(48, 60), UTM @ Affine.scale(0.5))
    with pytest.raises(InputError, match="more than 1,000 classes"):
        load_study(factor='{ path = "a.tif", kind = "categorical" }')


def test_raster_distance_features_are_boundary_cells(write_raster, load_study):
    lake = np.zeros((24, 30), "u1")
    lake[4:8, 4:9] = 1
    write_raster("lake.tif", lake)
    features = load_study(factor='{ path = "lake.tif", kind = "distance" }').factors["f"]
    assert np.array_equal(features.interior_mask, lake)
    assert len(features.geometries) == 14
    assert features.geometries[0].coords[0] == UTM @ (4.5, 4.5)


def test_cell_size_averages_whole_cells(write_raster, load_study):
    layers = load_study(study_text="cell_size = 100")
    assert layers.grid.transform.a == 90
    np.testing.assert_allclose(layers.elevation, ELEVATIONS.reshape(8, 3, 10, 3).mean(axis=(1, 3)), rtol=1e-6)
    with pytest.raises(InputError, match="can only coarsen"):
        load_study(study_text="cell_size = 10")


def test_finest_factor_defines_the_grid_without_a_dem(write_raster, load_study):
    write_raster("coarse.tif", ELEVATIONS[:12, :15], UTM @ Affine.scale(2))
    layers = load_study(None, '"coarse.tif"\nfine = "dem.tif"')
    assert layers.elevation is None
    assert layers.grid.shape == (24, 30)
    assert layers.valid_mask.all()


@pytest.mark.parametrize(
    ("size", "message"), [(200_000, "past the limit"), (100_000, "at least 40.0 GB.* 9.0 GB is free")]
)
def test_oversized_raster_is_rejected_before_reading(load_study, tmp_path, monkeypatch, size, message):
    monkeypatch.setattr("shutil.disk_usage", lambda directory: SimpleNamespace(free=9e9))
    (tmp_path / "huge.vrt").write_text(
        f'<VRTDataset rasterXSize="{size}" rasterYSize="{size}"><SRS>EPSG:32643</SRS>'
        '<GeoTransform>400000, 1, 0, 3800000, 0, -1</GeoTransform><VRTRasterBand dataType="Float32"/></VRTDataset>'
    )
    with pytest.raises(InputError, match=f"(?s){message}.*cell_size"):
        load_study('"huge.vrt"')


@pytest.mark.parametrize("fraction", [0, 0.02, 0.6])
def test_truncated_file_is_rejected(write_raster, load_study, tmp_path, fraction):
    content = (tmp_path / "dem.tif").read_bytes()
    (tmp_path / "cut.tif").write_bytes(content[: int(len(content) * fraction)])
    with pytest.raises(InputError, match="cut.tif: the file cannot be read"):
        load_study('"cut.tif"')


def test_geographic_ascii_grid_without_crs(shared, load_study):
    path = shared / "as_found" / "srtm_degrees_no_crs.asc"
    with pytest.raises(InputError, match="EPSG:4326"):
        load_study(f"'{path}'")
    layers = load_study(f"'{path}'", study_text="crs = 4326")
    assert np.array_equal(layers.elevation, np.loadtxt(path, skiprows=6))
    assert layers.grid.cell_size_m[1].mean() == pytest.approx(26.4, abs=0.1)


def test_sindhupalchok_land_cover_and_rainfall(shared, load_study):
    cover, rain = (shared / "as_found" / f"Sindhupalchok_{name}.tif" for name in ("LULC_30m", "Rainfall_Raster"))
    assert "0" in load_study(None, f"'{cover}'").factors["f"].labels
    layers = load_study(None, f"{{ path = '{cover}', nodata = 0 }}\nrain = '{rain}'")
    assert layers.factors["f"].labels[0] == "10"
    with rasterio.open(rain) as file:
        expected = np.full(layers.grid.shape, np.nan, "f4")
        warp_options = {"dst_transform": layers.grid.transform, "dst_crs": file.crs, "resampling": Resampling.bilinear}
        reproject(rasterio.band(file, 1), expected, src_nodata=np.nan, dst_nodata=np.nan, **warp_options)
    np.testing.assert_allclose(layers.factors["rain"].values, expected, rtol=1e-5)
