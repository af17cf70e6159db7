"""End-to-end tests of the `lsm` command."""

import json
import shutil
import subprocess
import sys
from configparser import ConfigParser
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
from commands import LSM, run_with_empty_stderr
from pyproj import Geod
from studies import SHAPE, read_raster, sample_weighted_cells, write_study

from landslide_lsm.cli.main import main


@pytest.fixture
def lsm(monkeypatch, capfd):
    """A function that calls the entry point in this process, and returns stdout, or stderr if `status` is not 0."""

    def run_main(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["lsm", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        stdout, stderr = capfd.readouterr()
        assert exit_info.value.code == status, stderr
        return stderr if status else stdout

    return run_main


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    directory = tmp_path_factory.mktemp("elsewhere")
    assert "simulated" in run_with_empty_stderr(LSM, "demo", cwd=directory)
    return directory / "demo"


def test_help_imports_no_heavy_library():
    code = "import sys, landslide_lsm.cli.main; print(*{'numpy', 'torch', 'pandas', 'rasterio'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
    assert "predict" in run_with_empty_stderr(LSM, "--help")


def test_demo_writes_every_documented_file(demo):
    names = "study.toml susceptibility.tif zones.tif zones.csv run.json metrics.json report.html map.html units.gpkg"
    names += " exposure.csv susceptibility.qml zones.qml applicability.tif uncertainty.tif model/model.json"
    assert [name for name in names.split() if not (demo / name).is_file()] == []
    for name, dtype in [("susceptibility", "float32"), ("zones", "uint8"), ("uncertainty", "float32")]:
        with rasterio.open(demo / f"{name}.tif") as file:
            assert (file.dtypes[0], file.tags(ns="IMAGE_STRUCTURE")["LAYOUT"]) == (dtype, "COG")
            assert file.nodata is not None
    run, metrics = (json.loads((demo / f"{name}.json").read_bytes()) for name in ("run", "metrics"))
    assert {"read", "fit", "validate", "reach", "map", "write", "report"} == run["seconds"].keys()
    assert metrics["auc_interval"][0] < metrics["auc"] < metrics["auc_interval"][1] < 0.93
    assert metrics["auc"] > 0.84


def test_scores_are_relative_densities_and_areas_are_geodesic(demo):
    scores, table = read_raster(demo / "susceptibility.tif"), pd.read_csv(demo / "zones.csv")
    assert np.nanmean(scores / (1 - scores)) == pytest.approx(1, abs=0.05)
    with rasterio.open(demo / "zones.tif") as file:
        (west, south, east, north), zones = file.bounds, file.read(1)
    total_km2 = (
        Geod(ellps="WGS84").polygon_area_perimeter([west, east, east, west], [south, south, north, north])[0] / 1e6
    )
    np.testing.assert_allclose(table.area_km2, total_km2 * np.bincount(zones.ravel())[1:] / zones.size, rtol=2e-3)


@pytest.mark.usefixtures("text_only_pages")
def test_quick_and_predict_give_the_same_map(lsm, demo, tmp_path):
    lsm("map", demo / "study.toml", "--out", tmp_path / "quick", "--quick", "--workers", 1)
    lsm("predict", demo / "model", demo / "study.toml", "--out", tmp_path / "again")
    for directory in ("quick", "again"):
        for name in ("susceptibility.tif", "zones.tif"):
            np.testing.assert_array_equal(read_raster(tmp_path / directory / name), read_raster(demo / name))
        assert "held_out_landslides" not in pd.read_csv(tmp_path / directory / "zones.csv")
    assert not (tmp_path / "quick" / "metrics.json").exists()
    assert not json.loads((tmp_path / "again" / "metrics.json").read_bytes())["independent"]
    np.testing.assert_array_equal(read_raster(tmp_path / "again" / "reach.tif"), read_raster(demo / "reach.tif"))


def test_rezoning_updates_every_zone_output(lsm, demo, tmp_path, request):
    directory = shutil.copytree(demo, tmp_path / "copy")
    lsm("zones", directory, "--zones", "0.11,0.22,0.33,0.44")
    changed = {
        path.relative_to(directory).as_posix()
        for path, text in read_files(directory).items()
        if text != (demo / path.relative_to(directory)).read_bytes()
    }
    rezoned_names = (
        "zones.tif zones.csv exposure.csv units.gpkg report.html map.html run.json metrics.json model/zones.json"
    )
    rezoned_names += " reach_zones.tif zoning.gpkg priorities.csv report.docx map.pdf"
    assert changed == {".lsm-files-map.json", *rezoned_names.split()}
    scores, table = read_raster(directory / "susceptibility.tif"), pd.read_csv(directory / "zones.csv")
    np.testing.assert_array_equal(
        read_raster(directory / "zones.tif"), 1 + np.digitize(scores, [0.11, 0.22, 0.33, 0.44])
    )
    units = gpd.read_file(directory / "units.gpkg")
    assert (units.share_very_high * units.area_km2).sum() == pytest.approx(table.area_km2[4], rel=0.01)
    request.getfixturevalue("text_only_pages")
    lsm("zones", directory, "--zones", "natural-breaks")
    pd.testing.assert_frame_equal(pd.read_csv(directory / "zones.csv"), pd.read_csv(demo / "zones.csv"))


def test_explain_reports_a_named_location(lsm, demo):
    landslide = pd.read_csv(demo / "landslide_scores.csv").nlargest(1, "score").iloc[0]
    first_line, *effect_lines = lsm("explain", demo, "--at", f"[b]school:{landslide.x},{landslide.y}").splitlines()
    assert first_line.startswith(f"[b]school scores {landslide.score:.2f}")
    assert {line.split()[-1] for line in effect_lines[:3]} == {"steepness", "lithology", "roads"}


@pytest.mark.usefixtures("text_only_pages")
def test_chance_level_warning_is_first_and_quick_overwrite_removes_reports(lsm, tmp_path):
    study = write_study(tmp_path, sample_weighted_cells(np.ones(SHAPE), 300))
    assert lsm("map", study, "--out", tmp_path, "--model", "logistic").startswith("Warning: This map tests no better")
    assert "report.html" in lsm("map", study, "--out", tmp_path, "--quick", status=2)
    lsm("map", study, "--out", tmp_path, "--model", "logistic", "--quick", "--overwrite")
    assert not {"metrics.json", "report.html", "map.html", "uncertainty.tif"} & {
        path.name for path in tmp_path.iterdir()
    }


def test_compare_writes_a_table_and_a_figure(lsm, tmp_path):
    lsm("compare", write_study(tmp_path), "--out", tmp_path / "out", "--model", "gam,svm", "--model", "logistic")
    table = pd.read_csv(tmp_path / "out" / "comparison.csv")
    np.testing.assert_allclose(table.difference, table.auc - table.auc[0], atol=1e-9)
    assert len(table) == 3
    assert (tmp_path / "out" / "comparison.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("map absent.toml --out out", "absent.toml: No such file"),
        ("map study.toml --out out --model xgboost", "unknown model 'xgboost'. Choose from ensemble"),
        ("map study.toml --out out --zones 0.5,0.2,0.7,0.9", "one to six increasing numbers"),
        ("map study.toml --out out --at 1,2", "not on mapped ground"),
        ("map study.toml --out out --device abacus", "abacus"),
        ("map study.toml --out dem.tif", "dem.tif"),
        ("predict . study.toml --out out", "not a complete saved model"),
        ("zones . --zones quantiles", "no finished map"),
        ("report moxi study.toml --out out -p colour red", "no such parameter"),
    ],
)
def test_invalid_input_exits_with_status_2_and_writes_nothing(lsm, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    before = read_files(write_study(tmp_path).parent)
    assert message in lsm(*arguments.split(), status=2)
    assert read_files(tmp_path) == before
    assert not (tmp_path / "out").exists()


RUN_COMMANDS = """
import sys
from landslide_lsm.cli.main import main
for command in sys.argv[1:]:
    sys.argv = ["lsm", *command.split()]
    try:
        main()
    except SystemExit as exit:
        assert exit.code == 0, command
"""


def test_commands_write_nothing_to_stderr_up_to_interpreter_exit(tmp_path):
    """The commands share a process, to import the libraries once. The tests of demo, fetch and report check theirs."""
    write_study(tmp_path).unlink()
    commands = [
        "init",
        "check study.toml",
        "factors study.toml --out factors",
        "samples study.toml --out samples",
        "map study.toml --out map --quick",
        "zones map --zones quantiles",
        "explain map --at 400315,3799985",
        "predict map study.toml --out applied --quick",
        "compare study.toml --out comparison --model dnn --factors slope",
    ]
    assert "dnn" in run_with_empty_stderr(sys.executable, "-c", RUN_COMMANDS, *commands, cwd=tmp_path)


def test_kaghan_draft_maps_without_edits(lsm, shared, tmp_path):
    for file in set((shared / "kaghan").iterdir()) - {shared / "kaghan" / "study.toml"}:
        shutil.copyfile(file, tmp_path / file.name)
    lsm("init", tmp_path)
    assert "No problems found" in lsm("check", tmp_path / "study.toml")
    assert "3,813 of 3,820 landslides" in lsm("map", tmp_path / "study.toml", "--out", tmp_path / "out", "--quick")


def test_version_option_prints_the_version_in_settings():
    settings = ConfigParser()
    settings.read(Path(__file__).parents[1] / "settings.ini", encoding="utf-8")
    assert run_with_empty_stderr(LSM, "--version") == f"lsm {settings['DEFAULT']['version']}\n"
