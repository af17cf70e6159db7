"""Study files: reading, drafting and checking them."""

import shutil

import geopandas as gpd
import numpy as np
import pytest
import rasterio

from landslide_lsm.config.study import read_study
from landslide_lsm.data.discovery import draft_study
from landslide_lsm.datasets.simulated import write_example
from landslide_lsm.errors import InputError
from landslide_lsm.pipeline.input_validation import check_study


@pytest.fixture
def example(tmp_path):
    return read_study(write_example(tmp_path / "études [1] 研究", rows=60, columns=70))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('dem = "a.tif"\ninventroy = "b.shp"', "Did you mean 'inventory'"),
        ('dem = { path = "a.tif", kind = "numeric" }', "'kind' is not a key of dem"),
        ('dem = { path = "a.tif", study_crs = "EPSG:4326" }', "'study_crs' is not a key"),
        ('[factors]\na = { path = "a.tif", kind = "classes" }', "factors.a.kind.*'categorical'"),
        ('[factors]\na = "a.tif"\ninventory = "b.shp"', "'inventory' stands under .factors."),
        ('dem = "a.tif"\nfactors = ["b.tif"]', "factors: "),
        ('dem = "a.tif"\ncrs = "UTM 43"', "not a known coordinate system"),
        ('dem = "a.tif"\ncell_size = "30 m"', "cell_size: "),
        ('dem = "a.tif"\ninventory = { path = "a.csv", x = "Ost" }', "Give both x and y"),
        ('dem = "a.tif"\ninventory = { path = "a.csv", encoding = "chinois" }', "not a known encoding"),
        ('dem = "a.tif"\ninventory = { path = "a.csv", shift = [1, 2] }', "inventory.shift: write .dx, dy, dz"),
        ("dem = 3", "dem needs a path"),
        ('dem = "https://example.invalid/a.tif"', "not a local file"),
        ('dem = "/vsizip/a.zip/a.tif"', "not a local file"),
        (r'dem = "data\new.tif"', "Write / between folders"),
        (r'dem = "C:\Users\dem.tif"', "not valid TOML.*line 1"),
        ('dem =\u00a0"a.tif"', r"not valid TOML.*dem =\\xa0"),
        ("", "no DEM and no factor"),
    ],
)
def test_invalid_study_file_is_rejected(tmp_path, text, message):
    (tmp_path / "study.toml").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        read_study(tmp_path / "study.toml")


def test_windows_study_file(tmp_path):
    (tmp_path / "study.toml").write_bytes("dem = 'données\\dem.tif'\r\n".encode("utf-8-sig"))
    assert read_study(tmp_path).dem.path == tmp_path / "données" / "dem.tif"


def test_names_are_escaped_in_html(tmp_path):
    (tmp_path / "study.toml").write_text('title = "<i>"\n[factors]\n"<b>" = { path = "<u>.shp", field = "<s>" }')
    html = read_study(tmp_path)._repr_html_()
    for tag in "ibus":
        assert f"&lt;{tag}&gt;" in html
        assert f"<{tag}>" not in html


def test_check_lists_every_problem_despite_an_invalid_dem(example):
    corrupt_paths = [example.dem.path, example.inventory.path, example.factors["ndvi"].path]
    for path in corrupt_paths:
        path.write_bytes(b"broken")
    check = check_study(example.path)
    assert sorted(problem.source for problem in check.problems) == sorted(corrupt_paths)
    assert check.table.loc["factors.faults", "size"].endswith("lines")


def test_check_covers_zones_and_exposure(example):
    text = example.path.read_text(encoding="utf-8")
    text = text.replace(
        "[exposure]", f'[exposure]\nhomes = {{ path = "{example.inventory.path.name}", field = "floors" }}'
    )
    example.path.write_text('zones = "jenks"\n' + text, encoding="utf-8")
    zones, exposure = check_study(example.path).problems
    assert "'jenks'" in zones.cause
    assert "'floors'" in exposure.cause


def test_draft_matches_example_and_excludes_derived_layers(example):
    directory = example.path.parent
    with pytest.raises(InputError, match="there already"):
        draft_study(directory)
    example.path.unlink()
    landslides = gpd.read_file(example.inventory.path)
    landslides.to_file(directory / "copy.shp")
    landslides.centroid.to_file(directory / "centres.gpkg")
    with rasterio.open(example.dem.path) as file:
        profile, elevations = file.profile, file.read()
    numbered = np.where(elevations > np.quantile(elevations, 0.95), elevations, 0)
    for name, values in {"susceptibility": elevations, "patches": numbered}.items():
        with rasterio.open(directory / f"{name}.tif", "w", **profile) as file:
            file.write(values)
    (directory / "torn.tif").write_bytes(b"II*")

    drafted_study = read_study(draft_study(directory))
    assert (drafted_study.dem.path, drafted_study.inventory.path) == (example.dem.path, example.inventory.path)
    actual, expected = (
        sorted((layer.path, layer.kind) for layer in study.factors.values()) for study in (drafted_study, example)
    )
    assert actual == expected
    assert not check_study(directory).problems


def test_kaghan_draft_matches_its_study(shared, tmp_path):
    for file in (shared / "kaghan").iterdir():
        if file.name != "study.toml":
            shutil.copyfile(file, tmp_path / file.name)
    studies = read_study(draft_study(tmp_path)), read_study(shared / "kaghan")
    drafted, expected = ({(layer.path.name, layer.kind) for layer in study.layers().values()} for study in studies)
    assert drafted == expected
    check = check_study(tmp_path)
    assert not check.problems
    assert check.table.loc["factors.geology", "read as"] == "9 classes"


@pytest.mark.parametrize(("area", "record_count"), [("ecuador", "175"), ("gerecse", "41"), ("south_tyrol", "1,877")])
def test_real_studies_pass_check(shared, area, record_count):
    check = check_study(shared / area)
    assert not check.problems
    assert f"used of {record_count};" in check.table.loc["inventory", "values"]
