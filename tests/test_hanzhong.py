"""The Hanzhong paper's method on real areas, on small inventories, and as a report."""

import numpy as np
import pandas as pd
import pytest
import rasterio
import torch
from scipy.spatial.distance import cdist, pdist
from scipy.stats import spearmanr
from studies import PRONE, write_study
from torch import nn

from landslide_lsm import map_study, network_recipe
from landslide_lsm.datasets.simulated import write_example
from landslide_lsm.factors.factor import Factor
from landslide_lsm.models.baselines import Svm
from landslide_lsm.papers.hanzhong.blocks import ARCHITECTURES
from landslide_lsm.papers.hanzhong.dadrcnn import PatchNetwork
from landslide_lsm.papers.hanzhong.experiments import PreprocessedSvm
from landslide_lsm.papers.hanzhong.samples import draw_spaced_samples
from landslide_lsm.reporting.paper_reports import paper_report
from landslide_lsm.runtime import map_parallel, running_on
from landslide_lsm.sampling.sample_set import load_sample_set

FACTORS = [Factor("slope"), Factor("rain")]


def simulate_patches(landslides, seed=0):
    """3 x 3 patches of noise, whose first factor is higher on landslides."""
    y = np.repeat([1, 0], landslides)
    X = np.random.default_rng(seed).normal(size=(len(y), 2, 3, 3)).astype(np.float32)
    X[:, 0] += y[:, None, None]
    return X, y


@pytest.mark.parametrize("area, is_spacing_feasible", [("gerecse", True), ("ecuador", False)])
def test_negative_samples_respect_minimum_spacing(shared, area, is_spacing_feasible):
    sample_set = load_sample_set(shared / area / "study.toml")
    (cells, labels, _), spacing_m = draw_spaced_samples(sample_set, np.random.default_rng(0))
    negatives, landslides = (
        np.column_stack(sample_set.stack.grid.get_cell_centers(selected_cells))
        for selected_cells in (cells[labels == 0], sample_set.landslide_cells.cell.to_numpy())
    )
    assert (spacing_m == 1000) == is_spacing_feasible
    assert labels.mean() == 0.5
    assert min(pdist(negatives).min(), cdist(negatives, landslides).min()) >= spacing_m - 1e-3 > 100


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_network_fits_fifteen_landslides(architecture):
    model = PatchNetwork(FACTORS, architecture=architecture, patch=3, max_epochs=3).fit(*simulate_patches(15))
    assert model.score(*simulate_patches(200, seed=1)) > 0.7


def test_parallel_fits_equal_a_serial_fit():
    def fit_weights(_):
        return PatchNetwork(FACTORS, patch=3, max_epochs=1).fit(*simulate_patches(50)).weights_

    serial_weights = fit_weights(0)
    with running_on(workers=3):
        for parallel_weights in map_parallel(fit_weights, range(3)):
            np.testing.assert_equal(parallel_weights, serial_weights)


class WithRelu(PatchNetwork):
    def build_module(self):
        network = super().build_module()
        network.blocks[0].second.append(nn.ReLU())
        return network


class CentredPatches(PatchNetwork):
    def prepare_inputs(self, X):
        prepared = super().prepare_inputs(X)
        return prepared - prepared.mean((2, 3), keepdims=True)


@pytest.mark.parametrize("network_class", [PatchNetwork, WithRelu, CentredPatches])
def test_subclass_scores_match_its_torch_module(network_class):
    model = network_class(FACTORS, patch=3, max_epochs=2).fit(*simulate_patches(50))
    image = np.random.default_rng(1).normal(size=(2, 8, 9)).astype(np.float32)
    X = np.array([image[:, row : row + 3, column : column + 3] for row in range(6) for column in range(7)])
    expected_scores = model.load_trained_module()(torch.tensor(model.prepare_inputs(X))).detach().numpy()
    np.testing.assert_allclose(model.decision_function(X), expected_scores, atol=1e-4)
    np.testing.assert_allclose(model.score_block(image, np.ones((6, 7), bool)), expected_scores, atol=1e-4)


def build_shallow_network(factors, patch):
    return nn.Sequential(nn.Conv2d(factors, 8, patch), nn.ReLU(), nn.Flatten(), nn.Linear(8, 1))


def test_custom_network_produces_a_map(tmp_path):
    result = map_study(
        write_study(tmp_path), tmp_path / "out", network_recipe(build_shallow_network, patch=3), quick=True
    )
    assert result.run["model"] == "build_shallow_network"
    assert spearmanr(result.susceptibility.ravel(), PRONE.ravel()).statistic > 0.6


def test_report_has_every_artifact_and_tables_match_maps(tmp_path):
    study, output_directory = write_example(tmp_path, rows=50, columns=60, landslides=60), tmp_path / "report"
    parameters = {"seeds": [0, 1], "patch": 3, "max_epochs": 1, "factors": ["slope", "lithology"]}
    parameters |= {
        "patch_sizes": [5],
        "models": ["logistic", network_recipe(build_shallow_network, patch=3, max_epochs=1)],
    }
    page = paper_report("hanzhong", study, output_directory, parameters).read_text(encoding="utf-8")
    for kind, count, suffixes in ("figure", 12, ["png", "pdf"]), ("table", 4, ["csv", "tex"]):
        for number in range(1, count + 1):
            assert f"{kind.title()} {number}." in page
            assert all((output_directory / f"{kind}s" / f"{kind}_{number}.{suffix}").exists() for suffix in suffixes)

    sample_set = load_sample_set(study)
    points = np.column_stack(sample_set.stack.grid.get_cell_centers(sample_set.landslides.cell.to_numpy()))
    for model, rows in pd.read_csv(output_directory / "tables" / "table_4.csv").groupby("model"):
        with rasterio.open(output_directory / "maps" / f"{model.lower()}_zones.tif") as zones:
            landslide_zones = np.concatenate(list(zones.sample(points)))
        with rasterio.open(output_directory / "maps" / f"{model.lower()}.tif") as scores:
            expected_zones = np.digitize(np.concatenate(list(scores.sample(points))), rows["from"][1:]) + 1
        assert np.array_equal(expected_zones, landslide_zones)
        assert rows.landslides.tolist() == np.bincount(landslide_zones, minlength=6)[1:].tolist()

    seeds, held_out = (
        pd.read_csv(output_directory / "tables" / f"{name}.csv", index_col=0) for name in ("seeds", "held_out")
    )
    assert np.allclose(seeds.mean(axis=1), held_out["paper's protocol"])
    assert {"logistic", "build_shallow_network", "DADRCNN 5 × 5"} < set(held_out["held out"].dropna().index)
    gains = pd.read_csv(output_directory / "tables" / "gains.csv", index_col=0)
    expected = held_out["held out"]["DADRCNN"] - held_out["held out"]["DADRCNN 5 × 5"]
    assert gains["held out"]["3 × 3 in place of 5 × 5"] == pytest.approx(expected)


def test_baseline_svm_is_tuned():
    X = np.random.default_rng(0).random((600, 2))
    y = (5 * X).astype(int).sum(axis=1) % 2  # a checkerboard too fine for the default kernel width
    tuned, untuned = (
        model.fit(X[:400], y[:400]).score(X[400:], y[400:]) for model in (PreprocessedSvm(FACTORS), Svm())
    )
    assert tuned > 0.75 > untuned
