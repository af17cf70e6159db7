"""The Moxi paper's recipes on random landslides, degenerate studies and real areas."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import geopandas as gpd
import nbformat
import numpy as np
import pandas as pd
import pytest
import rasterio
from affine import Affine
from commands import LSM, run_with_empty_stderr
from scipy.ndimage import gaussian_filter

from landslide_lsm.errors import InputError
from landslide_lsm.evaluation.cross_validation import cross_validate
from landslide_lsm.inference.prediction import predict_raster
from landslide_lsm.models.recipe import fit_recipe, fit_uncalibrated
from landslide_lsm.models.storage import save_model
from landslide_lsm.papers.moxi.coupled import DNN_I_LR, DNN_I_SVM
from landslide_lsm.papers.moxi.dnn import DNN
from landslide_lsm.papers.moxi.experiments import MoxiSettings, run_moxi_experiment
from landslide_lsm.papers.moxi.information import FREQUENCY_RATIO, INFORMATION_VALUE, WEIGHTS_OF_EVIDENCE
from landslide_lsm.pipeline.model_registry import load_model
from landslide_lsm.reporting.documents import convert_notebook_to_html
from landslide_lsm.reporting.paper_reports import get_report_notebook_path, parse_notebook_parameters
from landslide_lsm.sampling.sample_set import load_sample_set
from landslide_lsm.sampling.splits import make_spatial_splits

GRID_SIZE = 120
RECIPES = [INFORMATION_VALUE, FREQUENCY_RATIO, WEIGHTS_OF_EVIDENCE, DNN, DNN_I_LR, DNN_I_SVM]
parametrize_recipes = pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.name)


def simulate_field(seed):
    """A smooth random layer."""
    return gaussian_filter(np.random.default_rng(seed).normal(size=(GRID_SIZE, GRID_SIZE)), 2)


def write_study(directory, layers, cells, radius_m=0):
    """Write a study without a DEM. Integer layers are categorical."""
    transform = Affine(30, 0, 500_000, 0, -30, 4_000_000)
    lines = ['inventory = "landslides.gpkg"', "[factors]"]
    for name, image in layers.items():
        profile = {"width": GRID_SIZE, "height": GRID_SIZE, "count": 1, "crs": "EPSG:32643", "transform": transform}
        with rasterio.open(directory / f"{name}.tif", "w", dtype="float32", **profile) as file:
            file.write(image, 1)
        kind = "categorical" if image.dtype.kind == "i" else "numeric"
        lines.append(f'{name} = {{ path = "{name}.tif", kind = "{kind}" }}')
    points = gpd.points_from_xy(*(transform @ (cells % GRID_SIZE + 0.5, cells // GRID_SIZE + 0.5)), crs="EPSG:32643")
    gpd.GeoSeries(points.buffer(radius_m) if radius_m else points).to_file(directory / "landslides.gpkg")
    (directory / "study.toml").write_text("\n".join(lines))
    return directory / "study.toml"


@pytest.fixture(scope="module")
def noise_sample_set(tmp_path_factory):
    """300 landslides of five cells each, at random locations independent of the factors."""
    cells = np.random.default_rng(0).choice(GRID_SIZE**2, 300, replace=False)
    layers = {f"layer_{seed}": simulate_field(seed) for seed in range(8)}
    return load_sample_set(write_study(tmp_path_factory.mktemp("noise"), layers, cells, radius_m=35))


@pytest.fixture(scope="module")
def degenerate_study(tmp_path_factory):
    """20 landslides where `wetness` is high, with a duplicate, a constant and a categorical factor."""
    wetness = simulate_field(0)
    cells = np.random.default_rng(0).choice(np.argsort(wetness, axis=None)[-1000:], 20, replace=False)
    layers = {
        "wetness": wetness,
        "copy": wetness,
        "level": 0 * wetness,
        "rock": np.digitize(simulate_field(1), [-0.1, 0.1]),
    }
    return write_study(tmp_path_factory.mktemp("awkward"), layers, cells)


@pytest.mark.parametrize("recipe", [DNN_I_LR, DNN_I_SVM], ids=lambda recipe: recipe.name)
def test_random_landslides_give_chance_held_out_auc(noise_sample_set, recipe):
    assert cross_validate(recipe, make_spatial_splits(noise_sample_set)).auc == pytest.approx(0.5, abs=0.05)


def test_paper_protocol_is_optimistically_biased_on_random_landslides(noise_sample_set):
    assert (
        run_moxi_experiment(noise_sample_set, MoxiSettings(fold_count=1)).compute_test_ranks("DNN-I-SVM").mean() > 0.6
    )


def test_training_fold_samples_no_test_cells(noise_sample_set):
    train, test = make_spatial_splits(noise_sample_set)[0]
    cells = DNN_I_LR.sampler(train, DNN_I_LR.factors(train), np.random.default_rng(0)).cells
    assert len(cells) > 1000
    assert not np.isin(cells, np.r_[test.reference_cells, test.landslide_cells.cell]).any()


@parametrize_recipes
def test_degenerate_study_is_mapped_and_its_model_saved(degenerate_study, recipe, tmp_path):
    sample_set = load_sample_set(degenerate_study)
    model = fit_uncalibrated(recipe, sample_set)
    assert model.factor_names == ["wetness", "rock"]
    scores = predict_raster(model, sample_set.stack)
    assert np.isfinite(scores).all()
    assert np.median(scores.flat[sample_set.landslides.cell]) > np.quantile(scores, 0.8)
    assert np.isfinite(model.estimator.decision_function(np.array([[1e9, 3], [-1e9, 60_000]], np.float32))).all()
    save_model(model, tmp_path / "model")
    assert np.array_equal(predict_raster(load_model(tmp_path / "model"), sample_set.stack), scores)


def test_minimum_landslide_count_suffices_for_search_and_calibration(degenerate_study):
    sample_set = load_sample_set(degenerate_study)
    small_sample_set = sample_set.select_by_masks(np.arange(20) < 5, np.ones(len(sample_set.reference_cells), bool))
    scores = predict_raster(fit_recipe(DNN_I_SVM, small_sample_set), sample_set.stack)
    assert ((scores > 0) & (scores < 1)).all()


def test_more_landslide_cells_than_lowest_zone_cells(degenerate_study):
    sample_set = load_sample_set(degenerate_study)
    cells = np.flatnonzero(simulate_field(0) > np.quantile(simulate_field(0), 0.3))
    large_sample_set = replace(
        sample_set,
        landslides=pd.DataFrame({"cell": cells}),
        landslide_cells=pd.DataFrame({"landslide": range(len(cells)), "cell": cells}),
    )
    model = fit_uncalibrated(DNN_I_SVM, large_sample_set)
    assert np.median(model.compute_raw_scores(large_sample_set, cells)) > np.quantile(
        model.compute_raw_scores(large_sample_set, large_sample_set.background), 0.9
    )


def test_constant_factors_are_rejected(tmp_path):
    sample_set = load_sample_set(write_study(tmp_path, {"level": np.ones((GRID_SIZE, GRID_SIZE))}, np.arange(20) * 700))
    with pytest.raises(InputError, match="no factor varies"):
        fit_uncalibrated(INFORMATION_VALUE, sample_set)


def test_bivariate_methods_do_not_import_torch():
    code = "import sys, landslide_lsm.papers.moxi.information; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.fixture(scope="module")
def report_directory(degenerate_study, tmp_path_factory):
    """The report as plain papermill writes it, into a directory that holds the study and a table of the user's."""
    directory = shutil.copytree(degenerate_study.parent, tmp_path_factory.mktemp("moxi") / "report")
    (directory / "tables").mkdir()
    (directory / "tables/mine.csv").write_text("mine")
    text_parameters = {"quick": "true", "keep": "[copy]", "edges": "{copy: [0, 0.1]}", "models": "[forest]"}
    text_parameters |= {"svm_c": "7", "svm_gamma": "0.3", "study": str(directory / "study.toml"), "out": str(directory)}
    notebook = get_report_notebook_path("moxi")
    parameters = json.dumps(parse_notebook_parameters(notebook, text_parameters))
    subprocess.run(
        [sys.executable, "-m", "papermill", notebook, directory / "executed.ipynb", "-y", parameters], check=True
    )
    return directory


def test_plain_papermill_preserves_user_files(degenerate_study, report_directory):
    assert (report_directory / "tables/mine.csv").read_text() == "mine"
    for path in degenerate_study.parent.iterdir():
        assert (report_directory / path.name).read_bytes() == path.read_bytes()


def test_report_writes_every_artifact_and_applies_parameters(report_directory):
    page = convert_notebook_to_html(nbformat.read(report_directory / "executed.ipynb", 4))
    assert "C = 7, as asked, and gamma = 0.3, as asked" in page
    expected = [*(f"tables/table_{n}.csv" for n in range(1, 5)), *(f"figures/figure_{n}.png" for n in range(1, 6))]
    assert [name for name in [*expected, "maps/dnn-i-lr.tif"] if not (report_directory / name).is_file()] == []
    classes = pd.read_csv(report_directory / "tables/table_3.csv").groupby("factor")["class"].agg(list)
    assert list(classes.index) == ["copy", "rock"]
    assert classes["copy"] == ["below 0", "0 to 0.1", "0.1 and above"]

    scores, steps = (
        pd.read_csv(report_directory / f"tables/{name}.csv", index_col=0) for name in ("coupling", "steps")
    )
    equal_cell_aucs = scores["lowest-zone cells"]
    assert steps["lowest-zone cells"]["the whole coupling, for LR"] == pytest.approx(
        equal_cell_aucs["DNN-I-LR"] - equal_cell_aucs["LR"]
    )
    assert scores["held out"]["forest"] > 0.7


def test_coupling_gain_is_smaller_on_equal_test_cells_in_ecuador(shared):
    experiment = run_moxi_experiment(
        load_sample_set(shared / "ecuador" / "study.toml"), MoxiSettings(fold_count=1, nine_factors=True)
    )
    coupling = experiment.tabulate_gains().loc["the whole coupling, for LR"]
    assert coupling["paper's protocol"] > coupling["lowest-zone cells"] + 0.05
    dem_factor_names = "slope elevation aspect relief plan_curvature profile_curvature distance_to_streams"
    assert experiment.protocol_fit.models["DNN-I-LR"].factor_names == dem_factor_names.split()


def test_across_areas_report_tests_every_claim_in_every_area(tmp_path):
    run_with_empty_stderr(LSM, "report", "across-areas", "--out", tmp_path)
    gains = pd.read_csv(tmp_path / "tables/gains.csv")
    claims = pd.read_csv(tmp_path / "tables/table_2.csv", index_col="step")
    aucs = pd.read_csv(tmp_path / "tables/table_4.csv", index_col="area")
    assert gains.groupby("step").area.nunique().tolist() == [2] * 12
    assert (tmp_path / "figures/figure_2.pdf").exists()
    expected = aucs.iloc[-1]["DNN-I-LR"] - aucs.iloc[-1]["LR"]
    assert claims["mean gain"]["the whole coupling, for LR"] == pytest.approx(expected)


def test_dnn_i_lr_held_out_auc_in_ecuador(shared):
    assert cross_validate(DNN_I_LR, make_spatial_splits(load_sample_set(shared / "ecuador" / "study.toml"))).auc > 0.75
