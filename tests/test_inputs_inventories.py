"""Inventory and vector formats: each variant gives the reference landslides or an `InputError`."""

import sqlite3
import zipfile
from contextlib import closing

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
from affine import Affine
from rasterio.features import rasterize

from landslide_lsm.config.study import Layer, Study, read_study
from landslide_lsm.data import inventory as inventory_module
from landslide_lsm.data.factor_layers import read_factor_layer
from landslide_lsm.data.inventory import read_inventory, summarize_nodata_by_layer
from landslide_lsm.data.layers import load_layers
from landslide_lsm.errors import InputError
from landslide_lsm.io import vectors
from landslide_lsm.zoning.units import (
    build_unit_table,
    list_user_columns,
    read_geopackage_layer,
    read_units,
    save_units,
)
from landslide_lsm.zoning.zones import ClassifiedRaster

UTM = Affine(30, 0, 400_000, 0, -30, 3_800_000)
CELLS = [45, 130, 251, 377]
YEARS = [2015, 2009, 1998, 2021]
POINTS = gpd.GeoDataFrame(
    {"type": ["slide", "fall", "slide", "glissé"], "date": ["2015-04-25", "2009-11-03", "1998-01-17", "2021-06-08"]},
    geometry=gpd.points_from_xy(*(UTM @ (np.array(CELLS) % 20 + 0.5, np.array(CELLS) // 20 + 0.5))),
    crs=32643,
)
TABLE = POINTS.drop(columns="geometry").assign(
    longitude=POINTS.to_crs(4326).geometry.x.round(6), latitude=POINTS.to_crs(4326).geometry.y.round(6)
)
CSV = TABLE.to_csv(index=False, lineterminator="\n")


def write_raster(path, values):
    with rasterio.open(path, "w", "GTiff", 20, 20, 1, "EPSG:32643", UTM, "float32") as file:
        file.write(values, 1)
    return Layer(path=path)


def build_box(left, top, right, bottom):
    """Return a rectangle whose bounds are given in cell coordinates."""
    return shapely.box(*(UTM @ (left, bottom)), *(UTM @ (right, top)))


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    """20 x 20 cells. The DEM lacks the last row, and the rainfall the last column."""
    directory, (rows, columns) = tmp_path_factory.mktemp("study"), np.mgrid[:20, :20]
    dem = write_raster(directory / "dem.tif", np.where(rows < 19, 900.0, np.nan))
    rain = write_raster(directory / "rain.tif", np.where(columns < 19, 1.5, np.nan))
    return load_layers(Study(path=directory / "study.toml", dem=dem, factors={"rain": rain}))


@pytest.fixture
def load_inventory(layers, tmp_path):
    def load_inventory(content, name="slides.csv", **keys):
        path = tmp_path / name
        if isinstance(content, gpd.GeoDataFrame | gpd.GeoSeries):
            content.to_file(path)
        elif content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_inventory(Layer(path=path, **keys), layers)

    return load_inventory


def assert_expected_inventory(inventory, has_dates=True):
    assert inventory.landslides.cell.tolist() == CELLS
    assert not has_dates or np.floor(inventory.landslides.year).tolist() == YEARS


def format_csv_dates(date_format):
    return TABLE.assign(date=pd.to_datetime(TABLE.date).dt.strftime(date_format)).to_csv(index=False)


def format_sexagesimal(degrees, hemisphere):
    return f"{degrees // 1:.0f}°{degrees * 60 % 60 // 1:.0f}'{degrees * 3600 % 60:.2f}\"{hemisphere}"


TEXT_TABLES = {
    "plain": CSV,
    "tabs": TABLE.to_csv(index=False, sep="\t"),
    "spaces": TABLE.to_csv(index=False, sep=" "),
    "semicolons and decimal commas": TABLE.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": TABLE.to_csv(index=False, decimal=","),
    "byte-order mark": TABLE.iloc[:, ::-1].to_csv(index=False).encode("utf-8-sig"),
    "utf-16": CSV.encode("utf-16"),
    "windows": CSV.replace("\n", "\r\n").encode("cp1252"),
    "title": "Landslides, by district; 2021\n\n" + CSV,
    "empty rows": CSV.replace("\n", "\n,,,\n\n"),
    "header repeated": CSV + CSV,
    "units and a note": CSV.replace("\n", "\n,,deg,deg\n", 1) + "Source: field survey\n",
    "capitals": CSV.upper(),
    "short names": CSV.replace("longitude,latitude", "Long (°E), LAT_DD").replace("date", "Event Date"),
    "chinese names": CSV.replace("longitude,latitude", "经度,纬度").replace("date", "日期"),
    "minutes and seconds": TABLE.assign(
        longitude=TABLE.longitude.apply(format_sexagesimal, hemisphere="E"),
        latitude=TABLE.latitude.apply(format_sexagesimal, hemisphere="N"),
    ).to_csv(index=False),
    **{f"dates as {s}": format_csv_dates(s) for s in ["%d.%m.%Y", "%m/%d/%Y", "%d %b %Y", "%B %d, %Y", "%Y%m%d", "%Y"]},
    **{
        f"dates as {s}": format_csv_dates(s)
        for s in ["%d-%b-%y", "%d/%m/%y", "%Y-%m-%dT%H:%M:%SZ", "%Y/%m/%d", "%Y-%m"]
    },
}


@pytest.mark.parametrize("table_format", TEXT_TABLES)
def test_text_tables(load_inventory, table_format):
    assert_expected_inventory(load_inventory(TEXT_TABLES[table_format]))


def test_projected_tables(load_inventory):
    table = pd.DataFrame({"Easting": POINTS.geometry.x, "Northing": POINTS.geometry.y})
    for text in [
        table.to_csv(),
        table.to_csv(float_format="{:,.0f}".format),
        table.to_csv(float_format="{:,.1f}".format, sep=";").translate(str.maketrans(",.", ".,")),
        POINTS.to_csv(),
    ]:
        assert_expected_inventory(load_inventory(text, study_crs="EPSG:32643"), has_dates=False)
    with pytest.raises(InputError, match="names no coordinate system"):
        load_inventory(table.to_csv())
    with pytest.raises(InputError, match="x and y are swapped"):
        load_inventory(table.set_axis(["y", "x"], axis=1).to_csv(), crs="EPSG:32643")
    with pytest.raises(InputError, match="none of its landslides lies on the grid"):
        load_inventory(table.to_csv(), crs="EPSG:32644")
    assert_expected_inventory(
        load_inventory(CSV, study_crs="EPSG:32643")
    )  # longitude and latitude are degrees regardless of study_crs


def test_workbook_with_cover_sheet_and_title(load_inventory, tmp_path):
    with pd.ExcelWriter(tmp_path / "slides.xlsx") as workbook:
        pd.DataFrame({"Notes": ["Surveyed in May"]}).to_excel(workbook, sheet_name="About")
        TABLE.assign(date=pd.to_datetime(TABLE.date)).to_excel(workbook, sheet_name="Data", startrow=3, startcol=1)
        workbook.sheets["Data"]["A1"] = "Landslides"
    assert_expected_inventory(load_inventory(None, "slides.xlsx"))
    with pd.ExcelWriter(tmp_path / "slides.xlsx", mode="a") as workbook:
        TABLE[:1].to_excel(workbook, sheet_name="Old")
    with pytest.raises(InputError, match="'Data', 'Old'"):
        load_inventory(None, "slides.xlsx")
    assert_expected_inventory(load_inventory(None, "slides.xlsx", layer="Data"))


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (CSV.replace("longitude,latitude", "latitude,longitude"), "a.csv", "latitude and longitude are swapped"),
        (CSV.replace("longitude", "place"), "a.csv", "no columns that are named as coordinates"),
        (CSV.replace("73.9", "73,9"), "a.csv", "row 2 has more values"),
        (CSV.replace("73.9", "7e.9"), "a.csv", "row 2 has '7e.9"),
        ("longitude,latitude\n", "a.csv", "no landslide to use"),
        *[
            (b"\x00\x01 not a map", f"a.{extension}", "cannot be read")
            for extension in ["shp", "gpkg", "geojson", "kmz", "zip", "xlsx", "xls"]
        ],
    ],
)
def test_invalid_files_are_rejected(load_inventory, content, name, message):
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        load_inventory(content, name)


@pytest.mark.parametrize(
    ("positive", "negative"), [("TRUE", "FALSE"), (1, 0), ("Yes", "no"), ("landslide", "non-landslide")]
)
def test_presence_column(load_inventory, positive, negative):
    table = pd.concat(
        [TABLE.assign(Landslide=positive), TABLE.assign(Landslide=negative, latitude=TABLE.latitude + 3e-4)]
    )
    inventory = load_inventory(table.to_csv())
    assert_expected_inventory(inventory)
    assert inventory.exclusion_counts == {"not marked as a landslide in Landslide": 4}
    assert_expected_inventory(load_inventory(table.rename(columns={"Landslide": "moved"}).to_csv(), field="moved"))


def build_labeled_csv(column, positive, negative, copy_count=1):
    stable = TABLE.assign(**{column: negative}, latitude=TABLE.latitude + 3e-4)
    return pd.concat([TABLE.assign(**{column: positive}), stable] * copy_count).to_csv(index=False)


@pytest.mark.parametrize(
    ("column", "positive", "negative"),
    [
        ("label", "slide", "no slide"),
        ("Status", "landslide", "non-landslide"),
        ("kind", "Landslide point", "Stable"),
        ("Art", "Rutschung", "keine Rutschung"),
        ("tipo", "deslizamiento", "sin deslizamiento"),
        ("类型", "滑坡", "非滑坡"),
        ("是否滑坡", "是", "否"),
        ("Is_Landslide", 1, -1),
        ("frana", "Sì", "No"),
    ],
)
def test_text_presence_labels(load_inventory, column, positive, negative):
    assert_expected_inventory(load_inventory(build_labeled_csv(column, positive, negative)))


@pytest.mark.parametrize(
    ("column", "positive", "negative", "copy_count"),
    [
        ("label", 2, 1, 1),
        ("CLASS", 1, 2, 1),
        ("Status", 1, 0, 1),
        ("Status", "unstable", "stable", 1),
        ("target", "A", "B", 1),
        ("landslide", "evet", "hayır", 1),
        ("gridcode", 1, 0, 5),
        ("tyyppi", "skred", "no skred", 5),
        ("gridcode", 2, 1, 5),
        ("is_valid_landslide", 1, 0, 1),
        ("obs", "Yes", "No", 1),
        ("condition", "failed", "stable", 1),
        ("Response", "Yes", "No", 1),
        ("slide", 1, 0, 1),
    ],
)
def test_ambiguous_labels_are_rejected(load_inventory, column, positive, negative, copy_count):
    text = build_labeled_csv(column, positive, negative, copy_count)
    with pytest.raises(InputError, match=f"slides.csv: column '{column}' holds.*where.*presence_only"):
        load_inventory(text)
    assert len(load_inventory(text, presence_only=True).landslides) == 8
    assert_expected_inventory(load_inventory(text, where=f"{column} IN ('{positive}')"))


@pytest.mark.parametrize(
    ("column", "first", "other"),
    [("Status", "active", "stable"), ("class", "slide", "fall"), ("checked", "yes", "no"), ("规模", "小型", "中型")]
    + [("Status", "Active", "Inactive"), ("active", 1, 0), ("fatalities", 0, 1), ("size", 1, 2), ("dip", "dry", "wet")],
)
def test_other_binary_columns_are_not_labels(load_inventory, column, first, other):
    assert len(load_inventory(build_labeled_csv(column, first, other)).landslides) == 8


def test_unbalanced_labels_are_rejected(load_inventory):
    with pytest.raises(InputError, match="column 'sampled' holds"):
        load_inventory(TABLE.assign(sampled=[1, 1, 1, 0]).to_csv())


@pytest.mark.parametrize("names", [("slide", "flow", "fall"), ("landslide", "debris_flow", "rockfall")])
def test_one_hot_movement_types_drop_no_rows(load_inventory, names):
    text = TABLE.assign(**dict(zip(names, [[1, 0, 0, 1], [0, 1, 0, 0], [0, 0, 1, 0]], strict=True))).to_csv()
    with pytest.raises(InputError, match=f"column '{names[0]}' holds"):
        load_inventory(text)
    assert_expected_inventory(load_inventory(text, presence_only=True))
    assert load_inventory(text, where=f"{names[0]} = 1").landslides.cell.tolist() == [45, 377]


def test_binary_covariates_beside_a_label_are_accepted(load_inventory):
    table = TABLE.assign(forest=[1, 0, 1, 0])
    assert load_inventory(table.assign(label=[1, 1, 0, 0]).to_csv()).landslides.cell.tolist() == [45, 130]
    assert load_inventory(table.assign(obs=[1, 1, 0, 0]).to_csv(), where="obs = 1").landslides.cell.tolist() == [
        45,
        130,
    ]


def test_flag_beside_movement_types_is_accepted_unless_named_landslide(load_inventory):
    table = TABLE.assign(type=["slide", "fall", "debris flow", "slide"])
    text = table.assign(has_photo=[1, 0, 1, 0]).to_csv()
    assert_expected_inventory(load_inventory(text))
    assert load_inventory(text, where="type = 'slide'").landslides.cell.tolist() == [45, 377]
    with pytest.raises(InputError, match="column 'IsValidLandslide' holds"):
        load_inventory(table.assign(IsValidLandslide=[1, 0, 1, 0]).to_csv())


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("year", [2015, 2009, 1998, 20123]),
        ("year", [20150, 20090, 19980, 20123]),
        ("date", [2015, 2009, 1998, 20123]),
        ("date", ["2015-04-25", "2009-11-03", "1998-01-17", 20123]),
        ("year", [2015, 2009, 1998, 2199]),
    ],
)
def test_mistyped_year_is_not_read_as_a_date(load_inventory, column, values):
    text = TABLE.drop(columns="date").assign(**{column: values}).to_csv()
    assert np.isnan(load_inventory(text).landslides.year[3])
    with pytest.raises(InputError, match="is not clear"):
        load_inventory(text, date=column)


def test_spreadsheet_serials_with_a_bare_year(load_inventory):
    assert_expected_inventory(load_inventory(TABLE.assign(date=[42119, 40120, 35812, 2021]).to_csv(), date="date"))


@pytest.mark.parametrize(("positive", "negative"), [("是", "否"), ("滑坡", "非滑坡")])
def test_labels_in_legacy_encoding(load_inventory, positive, negative):
    text = build_labeled_csv("滑坡", positive, negative).replace("é", "e").encode("gbk")
    assert_expected_inventory(load_inventory(text, encoding="gbk"))
    with pytest.raises(InputError, match="encoding"):
        load_inventory(text)


@pytest.mark.parametrize(("encoding", "selected", "other"), [("gbk", "滑坡", "崩塌"), ("cp1251", "оползень", "обвал")])
def test_filter_on_shapefile_without_cpg(load_inventory, tmp_path, encoding, selected, other):
    POINTS.assign(type=[selected, other, selected, selected]).to_file(tmp_path / "a.shp", encoding=encoding)
    (tmp_path / "a.cpg").unlink()
    with pytest.raises(InputError, match="a.shp: .*encoding"):
        load_inventory(None, "a.shp", where=f"type <> '{other}'")
    assert load_inventory(None, "a.shp", where=f"type <> '{other}'", encoding=encoding).landslides.cell.tolist() == [
        45,
        251,
        377,
    ]


@pytest.mark.parametrize(
    "where",
    ["type != 'fal'", "'fal' <> type", "type IN ('slide', 'fal')", "NOT \"type\" = 'fal'", "type NOT LIKE '%fal'"],
)
def test_filter_literal_absent_from_column_is_rejected(load_inventory, where):
    with pytest.raises(InputError, match="names '%?fal', which its column .* never holds"):
        load_inventory(CSV, where=where)
    assert len(load_inventory(CSV, where=where.replace("fal", "fall")).landslides) == 3


def test_coordinate_columns_by_name(load_inventory):
    table = pd.DataFrame({"x": 1, "y": 2, "Ost": POINTS.geometry.x, "Nord (m)": POINTS.geometry.y})
    assert_expected_inventory(load_inventory(table.to_csv(), x="ost", y="Nord (m)", crs="EPSG:32643"), has_dates=False)
    with pytest.raises(InputError, match="no columns that are named 'Ost' and 'Nord'"):
        load_inventory(table.to_csv(), x="Ost", y="Nord")
    text = table.iloc[:, 2:].to_csv(header=["X.Koordinate", "Y.Koordinate"])
    assert_expected_inventory(load_inventory(text, crs="EPSG:32643"), has_dates=False)


def test_long_wkt_field(load_inventory):
    outlines = POINTS.set_geometry(POINTS.buffer(10, quad_segs=2000)).to_csv()
    assert len(outlines) > 4 * 131_072
    assert_expected_inventory(load_inventory(outlines, crs="EPSG:32643"))


def test_multipart_inventory_is_exploded(load_inventory):
    discs = POINTS.buffer(10)
    for geometries in discs, discs.exterior, POINTS.geometry:
        inventory = load_inventory(gpd.GeoSeries([geometries.union_all()], crs=32643), "a.gpkg")
        assert_expected_inventory(inventory, has_dates=False)
        assert inventory.read_count == 4


def test_third_label_value_is_rejected(load_inventory):
    with pytest.raises(InputError, match="not a yes or no: it holds '2'"):
        load_inventory(TABLE.assign(label=[0, 1, 2, 2]).to_csv())


def test_raster_labels(layers, tmp_path):
    inventory_values = np.zeros((20, 20))
    inventory_values.flat[CELLS] = 1
    for other, where in [(np.eye(20) * 2, "value = 1"), (np.where(inventory_values, 0, 2), "value < 2")]:
        layer = write_raster(tmp_path / "a.tif", inventory_values + other)
        with pytest.raises(InputError, match="a.tif: the cells hold '1', '2'.*where"):
            read_inventory(layer, layers)
        assert_expected_inventory(read_inventory(Layer(path=layer.path, where=where), layers), has_dates=False)
    inventory_values[0] = 255
    assert_expected_inventory(
        read_inventory(write_raster(tmp_path / "a.tif", inventory_values), layers), has_dates=False
    )


@pytest.mark.parametrize("name", ["a.gpkg", "a.shp", "a.geojson", "a.csv"])
def test_nullable_integers_survive_unit_round_trip(layers, tmp_path, name):
    ids = {"parcel": [610702001001000001, 610702001001000002, None, 7], "ward": [1, None, 3, 4]}
    parcels = gpd.GeoDataFrame(
        {key: pd.array(values, "Int64") for key, values in ids.items()}, geometry=POINTS.buffer(40)
    )
    (parcels.to_csv if name == "a.csv" else parcels.to_file)(tmp_path / name, index=False)
    study = layers.study.model_copy(update={"units": Layer(path=tmp_path / name, crs="EPSG:32643")})
    zones = np.ones((20, 20), "u1")
    classified = ClassifiedRaster(layers.grid, zones / 2, np.array([0.5]))
    save_units(build_unit_table(read_units(study.units, layers.grid), classified), tmp_path / "units.gpkg")
    saved_units = read_geopackage_layer(tmp_path / "units.gpkg", "units")
    save_units(
        build_unit_table(saved_units[[*list_user_columns(saved_units), "geometry"]], classified),
        tmp_path / "units.gpkg",
    )
    with closing(sqlite3.connect(tmp_path / "units.gpkg")) as file:
        assert repr(file.execute("SELECT parcel, ward FROM units").fetchall()) == repr(
            list(zip(*ids.values(), strict=True))
        )


def test_special_file_names_and_unsupported_layers(load_inventory, tmp_path):
    POINTS.to_file(tmp_path / "a.gpkg", layer="slides")
    POINTS.to_file(tmp_path / "a.gpkg", layer="surface")
    with closing(sqlite3.connect(tmp_path / "a.gpkg")) as file, file:
        file.execute("UPDATE gpkg_geometry_columns SET geometry_type_name = 'TIN' WHERE table_name = 'surface'")
    for name in "b.gpkg", "a;b.gpkg", "a#1;b%20c.gpkg":
        assert_expected_inventory(load_inventory((tmp_path / "a.gpkg").read_bytes(), name))
    with pytest.raises(InputError, match="a.rar: .*Unpack it"):
        load_inventory(b"Rar!", "a.rar")


@pytest.mark.parametrize("encoding", ["utf-8", "gbk"])
def test_zip_with_chinese_member_names(load_inventory, tmp_path, encoding):
    POINTS.to_file(tmp_path / "a.shp")
    name = "数据\\滑坡点".encode(encoding)
    with zipfile.ZipFile(tmp_path / "slides.zip", "w") as archive:
        for file in tmp_path.glob("a.*"):
            archive.write(file, "Q" * len(name) + file.suffix)
    content = (tmp_path / "slides.zip").read_bytes().replace(b"Q" * len(name), name)  # with no flag for UTF-8
    assert_expected_inventory(load_inventory(content, "slides.zip"))
    assert load_inventory(None, "slides.zip", encoding=encoding, layer="滑坡点").landslides.cell.tolist() == CELLS


def test_ambiguous_year_is_not_inferred(load_inventory):
    text = TABLE.assign(date=["03/04/05", "06/07/08", "0", ""]).to_csv()
    inventory = load_inventory(text)
    assert inventory.landslides.year.isna().all()
    assert "03/04/05" in inventory.notes[0]
    with pytest.raises(InputError, match="the year of '03/04/05' in row 2 .*2 of 4 rows"):
        load_inventory(text, date="date")


@pytest.mark.parametrize("name", ["a.shp", "a.gpkg", "a.geojson", "a.kml", "a.kmz", "a.fgb", "a.gdb", "滑坡 é.shp"])
def test_vector_formats_and_where(load_inventory, tmp_path, name):
    points = POINTS.set_geometry(POINTS.force_3d(900)).to_crs(4326)
    points.to_file(tmp_path / name, driver={"kml": "LIBKML", "kmz": "LIBKML", "gdb": "OpenFileGDB"}.get(name[-3:]))
    assert_expected_inventory(load_inventory(None, name))
    filtered = load_inventory(None, name, where="type IN ('Slide', 'glissé') AND date >= '2015-04-25'")
    assert filtered.landslides.cell.tolist() == [45, 377]
    assert filtered.exclusion_counts == {"not chosen by `where`": 2}


def test_where_on_a_table(load_inventory):
    text = TABLE.assign(depth=["9", "50,5", "100", ""]).to_csv(sep=";")
    assert load_inventory(text, where="depth > 20").landslides.cell.tolist() == [130, 251]
    for content, where, message in [
        (text, "type = 'flow'", "never holds.*'slide', 'fall'"),
        (text, "depth > 500", "no row meets"),
        (text, "dept > 20", "no such column: dept.*'depth'"),
        (text, "type = ", "fails"),
        (text.replace(";9", ";about 9"), "depth > 20", "holds 'about 9'"),
        (format_csv_dates("%d/%m/%Y"), "date > '2010-01-01'", "holds '25/04/2015'"),
    ]:
        with pytest.raises(InputError, match=message):
            load_inventory(content, where=where)


def test_zipped_shapefile_in_subdirectory(load_inventory, tmp_path):
    POINTS.to_file(tmp_path / "a.shp")
    with zipfile.ZipFile(tmp_path / "slides.zip", "w") as archive:
        for file in tmp_path.glob("a.*"):
            archive.write(file, f"export/{file.name}")
            archive.writestr(f"__MACOSX/export/._{file.name}", "")
    assert_expected_inventory(load_inventory(None, "slides.zip"))


def test_truncated_shapefile_is_rejected(load_inventory, tmp_path):
    POINTS.to_file(tmp_path / "a.shp")
    with pytest.raises(InputError, match="the file is truncated"):
        load_inventory((tmp_path / "a.shp").read_bytes()[:-30], "a.shp")
    with zipfile.ZipFile(tmp_path / "slides.zip", "w") as archive:
        for file in tmp_path.glob("a.*"):
            archive.write(file, file.name)
    with pytest.raises(InputError, match="slides.zip: the file is truncated"):
        load_inventory(None, "slides.zip")


def test_geopackage_layers_and_kml_folders(load_inventory, tmp_path):
    for name, rows in {"slides": POINTS, "old": POINTS[:1]}.items():
        rows.to_file(tmp_path / "a.gpkg", layer=name)
    assert_expected_inventory(load_inventory(None, "a.gpkg", layer="slides"))
    for keys in {}, {"layer": "slids"}:
        with pytest.raises(InputError, match="among 'slides', 'old'"):
            load_inventory(None, "a.gpkg", **keys)
    placemark = "<Folder><name>{0.Index}</name><Placemark><Point><coordinates>{0.longitude},{0.latitude}</coordinates>"
    kml_folders = "".join(placemark.format(row) + "</Point></Placemark></Folder>" for row in TABLE.itertuples())
    assert_expected_inventory(
        load_inventory(f"<kml><Document>{kml_folders}</Document></kml>", "a.kml"), has_dates=False
    )


def test_projected_geojson_without_crs(load_inventory):
    text = POINTS.set_crs(None, allow_override=True).to_json()
    assert_expected_inventory(load_inventory(text, "a.geojson", study_crs="EPSG:32643"))
    with pytest.raises(InputError, match="names no coordinate system"):
        load_inventory(text, "a.geojson")


def test_every_geometry_type_is_used_or_counted(load_inventory, layers):
    bow_tie = shapely.Polygon([UTM @ corner for corner in [(0, 4), (4, 6), (4, 4), (0, 6)]])
    geometries = [
        shapely.MultiPolygon([build_box(0, 0, 2, 1), build_box(3, 0, 4, 1)]),
        bow_tie,
        build_box(10.1, 10.1, 10.2, 10.2),
        shapely.MultiPoint([UTM @ (1.5, 12.5), UTM @ (3.5, 12.5)]),
        shapely.LineString([UTM @ (1.5, 14.5), UTM @ (2.5, 14.5), UTM @ (3.5, 14.5)]),
        build_box(10.1, 10.1, 10.2, 10.2).reverse(),
        *(shapely.Polygon(), None, build_box(30, 0, 31, 1), build_box(0, 19, 1, 20), build_box(19, 0, 20, 1)),
    ]
    inventory = load_inventory(gpd.GeoSeries(geometries, crs=32643), "a.gpkg")
    reasons = {"no location": 2, "outside the grid": 1, "no data in dem": 1, "no data in rain": 1, "duplicate": 1}
    assert inventory.exclusion_counts == reasons
    assert inventory.read_count == 12
    landslide_cells = inventory.landslide_cells.groupby("landslide").cell.agg(list).tolist()
    assert landslide_cells == [[0, 1, 3], [80, 83, 100, 103], [210], [241], [243], [281, 282, 283]]
    costs = summarize_nodata_by_layer(layers, inventory)
    assert costs.landslides.tolist() == [1, 1]
    assert costs.area_km2["rain"] == pytest.approx(19 * 900e-6)


def test_row_order_and_format_invariance(load_inventory):
    rng = np.random.default_rng(0)
    centers = shapely.points(*(UTM @ rng.uniform(0, 20, (2, 300))))
    landslides = gpd.GeoDataFrame(geometry=shapely.buffer(centers, rng.uniform(3, 70, 300), quad_segs=2), crs=32643)
    first = load_inventory(landslides, "a.gpkg")
    for name in ["b.gpkg", "b.shp", "b.geojson", "b.fgb"]:
        other = load_inventory(landslides.sample(frac=1, random_state=rng), name)
        assert other.landslide_cells.equals(first.landslide_cells)
        assert other.landslides.cell.equals(first.landslides.cell)


def test_raster_inventory(layers, tmp_path):
    inventory_values = np.zeros((20, 20))
    inventory_values[[1, 2, 3, 9], [1, 2, 3, 9]], inventory_values[15] = [1, 1, 2, 7], -9999
    inventory = read_inventory(write_raster(tmp_path / "a.tif", inventory_values), layers)
    assert inventory.landslide_cells.to_numpy().tolist() == [[0, 21], [0, 42], [0, 63], [1, 189]]


def test_area_and_surveyed_masks(layers, tmp_path):
    gpd.GeoSeries([build_box(0, 0, 20, 15)], crs=32643).to_crs(4326).to_file(tmp_path / "area.geojson")
    gpd.GeoSeries([build_box(1, 3, 2, 6), build_box(1, 8, 2, 9), build_box(1, 16, 2, 17)], crs=32643).to_file(
        tmp_path / "a.gpkg"
    )
    surveyed = write_raster(tmp_path / "surveyed.tif", (np.mgrid[:20, :20][0] < 5).astype("f4"))
    study = layers.study.model_copy(update={"area": Layer(path=tmp_path / "area.geojson"), "surveyed": surveyed})
    inventory = read_inventory(Layer(path=tmp_path / "a.gpkg"), load_layers(study))
    assert inventory.exclusion_counts == {"outside the area": 1, "outside the surveyed ground": 1}
    assert inventory.landslide_cells.cell.tolist() == [61, 81]


def test_size_limits(load_inventory, monkeypatch):
    monkeypatch.setattr(inventory_module, "MAX_LANDSLIDES", 3)
    with pytest.raises(InputError, match="limit of 3 landslides"):
        load_inventory(CSV)
    monkeypatch.setattr(vectors, "MAX_FEATURE_COUNT", 2)
    with pytest.raises(InputError, match="limit of 2 features"):
        load_inventory(POINTS, "a.gpkg")


def test_antipodal_line_is_excluded(layers, tmp_path):
    faults = shapely.linestrings([[(-104, 1), (-104, -1)], [(74, 34), (74, 35)]])
    gpd.GeoSeries(faults, crs=4326).to_file(tmp_path / "world.gpkg")
    assert len(read_factor_layer(Layer(path=tmp_path / "world.gpkg"), layers.grid).geometries) == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "which column.*'rock', 'age'"),
        ({"field": "rok"}, "Did you mean 'rock'"),
        ({"field": "rock", "kind": "numeric"}, "holds text"),
    ],
)
def test_ambiguous_polygon_factors_are_rejected(layers, tmp_path, keys, message):
    gpd.GeoDataFrame({"rock": ["tuff"], "age": [3]}, geometry=[build_box(0, 0, 9, 9)], crs=32643).to_file(
        tmp_path / "a.shp"
    )
    with pytest.raises(InputError, match=message):
        read_factor_layer(Layer(path=tmp_path / "a.shp", **keys), layers.grid)


def test_kaghan_inventory_matches_gdal(shared):
    layers = load_layers(read_study(shared / "kaghan"))
    inventory, georeference = read_inventory(layers.study.inventory, layers), {"transform": layers.grid.transform}
    assert inventory.read_count == 3820 == len(inventory.landslides) + sum(inventory.exclusion_counts.values())
    assert (inventory.landslides.year == 2006).mean() == pytest.approx(0.63, abs=0.01)
    covered = np.flatnonzero(rasterize(inventory.landslides.geometry, layers.grid.shape, **georeference))
    assert set(inventory.landslide_cells.cell) == {*covered, *inventory.landslides.cell}
    from_raster = layers.factors["geology"]
    from_shapes = read_factor_layer(Layer(path=shared / "kaghan" / "Geology.shp", field="unit"), layers.grid)
    assert from_shapes.labels == from_raster.labels
    assert np.mean(from_shapes.codes == from_raster.codes) > 0.99
    assert from_raster.names["2"] == "Salkhala"
    kml, outline = shared / "as_found" / "HimaTibetMap.kml", shapely.box(*layers.grid.bounds)
    nearest_m = np.sort(shapely.distance(read_factor_layer(Layer(path=kml), layers.grid).geometries, outline))[:100]
    np.testing.assert_allclose(nearest_m, gpd.read_file(kml).to_crs(32643).distance(outline).nsmallest(100))


def test_rsaga_inventory_uses_only_true_rows(shared):
    layers, path = load_layers(read_study(shared / "ecuador")), shared / "as_found" / "rsaga_landslides.csv"
    inventory = read_inventory(Layer(path=path, crs="EPSG:32717"), layers)
    positive_rows = pd.read_csv(path).query("lslpts")
    assert inventory.exclusion_counts["not marked as a landslide in lslpts"] == 1535 - 175
    assert set(inventory.landslides.cell) == set(layers.grid.locate_cells(positive_rows.x, positive_rows.y))


def test_sindhupalchowk_inventory(shared):
    cover = Layer(path=shared / "as_found" / "Sindhupalchok_LULC_30m.tif")
    layers = load_layers(Study(path=shared / "study.toml", factors={"cover": cover}))
    path = shared / "as_found" / "sindhupalchowk_landslides.csv"
    inventory, table = read_inventory(Layer(path=path), layers), pd.read_csv(path)
    assert inventory.read_count == 1434
    assert set(inventory.landslides.cell) == set(layers.grid.locate_cells(table.longitude, table.latitude)) - {-1}
