"""The example in the docstring of each public name runs, on a simulated study with the files that the examples name."""

import doctest
import shutil
from dataclasses import replace
from functools import partial

import geopandas as gpd
import nbformat
import pytest
import shapely
from affine import Affine
from pyproj import Transformer
from studies import CRS, HILLS, PRONE, RAIN, build_points, sample_weighted_cells, save_raster

import landslide_lsm as lsm
from landslide_lsm.datasets import download
from landslide_lsm.outputs.registry import Pages
from landslide_lsm.pipeline.model_registry import MODELS, resolve_recipe
from landslide_lsm.reporting import report as pages
from landslide_lsm.reporting.paper_reports import parse_notebook_parameters

STUDY_TEXT = 'dem = "{0}/dem.tif"\ninventory = "{0}/landslides.gpkg"\n[factors]\nrain = "{0}/{1}.tif"'
SCHOOL_LONGITUDE_LATITUDE = 73.35, 34.55  # in the example of `explain`


def write_layers(directory):
    """Write a DEM, an inventory, rainfall and geology around the school."""
    directory.mkdir(exist_ok=True)
    x, y = Transformer.from_crs(4326, CRS, always_xy=True).transform(*SCHOOL_LONGITUDE_LATITUDE)
    transform = Affine(30, 0, x - 1000, 0, -30, y + 1000)
    for name, values in {"dem": HILLS, "rain": RAIN, "wetter": RAIN + 1}.items():
        save_raster(directory / f"{name}.tif", values, transform=transform)
    build_points(sample_weighted_cells(PRONE, 60), transform=transform).to_file(directory / "landslides.gpkg")
    halves = shapely.box([x - 2000, x], y - 2000, [x, x + 2000], y + 2000)
    gpd.GeoDataFrame({"unit": ["shale", "granite"]}, geometry=halves, crs=CRS).to_file(directory / "geology.gpkg")


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("examples")
    (directory / "wetter.toml").write_text(STUDY_TEXT.format(".", "wetter"))
    for name in ".", "my-valley", "north", "south":
        write_layers(directory / name)
        (directory / name / "study.toml").write_text(STUDY_TEXT.format(".", "rain"))
    lsm.map_study(directory / "my-valley", directory / "my-valley/result", "logistic", report=False)
    return directory


def validate_report_parameters(notebook_path, parameters, prelude):
    """A replacement for `run_notebook` that checks `parameters` against the notebook's, and runs no cell."""
    parse_notebook_parameters(notebook_path, parameters)
    return nbformat.v4.new_notebook()


@pytest.fixture
def working_directory(template_directory, tmp_path, monkeypatch):
    """A copy of the files, with mocks for slow steps that are tested elsewhere: pages, reports, models, download."""
    monkeypatch.chdir(shutil.copytree(template_directory, tmp_path / "examples"))
    monkeypatch.setattr(pages, "render_pages", lambda _: Pages(b"", b"", b"", b""))
    monkeypatch.setattr("landslide_lsm.reporting.paper_reports.run_notebook", validate_report_parameters)
    monkeypatch.setattr("landslide_lsm.pipeline.map.write_example", partial(lsm.write_example, rows=50, columns=60))
    for name in "ensemble", "dadrcnn", "forest":
        monkeypatch.setitem(MODELS, name, partial(replace, resolve_recipe("logistic"), name=name))
    monkeypatch.setitem(
        download.PUBLISHED_DATASETS, "kaghan", download.PublishedDataset("", {}, STUDY_TEXT.format("..", "rain"))
    )
    return tmp_path / "examples"


class StatedOutputChecker(doctest.OutputChecker):
    """Compares the output only of examples that state one."""

    def check_output(self, want, got, optionflags):
        return not want or super().check_output(want, got, optionflags)


def run_docstring(docstring, namespace):
    """Run the examples in `docstring`, and return the counts. Failures are printed."""
    test = doctest.DocTestParser().get_doctest(docstring, namespace, "docstring", None, None)
    return doctest.DocTestRunner(StatedOutputChecker(), verbose=False).run(test)


@pytest.mark.parametrize("name", lsm.__all__)
def test_docstring_example_runs(working_directory, name):
    if name == "draft_study":
        (working_directory / "my-valley/study.toml").unlink()
    counts = run_docstring(getattr(lsm, name).__doc__, {"lsm": lsm, name: getattr(lsm, name)})
    assert counts.attempted > 0
    assert counts.skipped == 0
    assert counts.failed == 0


@pytest.mark.parametrize("docstring", [">>> lsm.read_study(directory='.')", ">>> 1 + 1\n3"])
def test_wrong_example_fails(docstring):
    assert run_docstring(docstring, {"lsm": lsm}).failed == 1
