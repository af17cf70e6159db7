"""The networks on a GPU. On a machine with only torch and the numerical libraries, from Python 3.12 up:

    python -m pytest --noconftest tests/test_cuda.py

`test_devices.py` checks on the CPU that this file still imports on such a machine.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import gaussian_filter
from scipy.special import expit
from torch import nn

from landslide_lsm.factors.factor import Factor
from landslide_lsm.models.devices import find_cuda_error
from landslide_lsm.models.training import Network
from landslide_lsm.papers.hanzhong.blocks import ARCHITECTURES
from landslide_lsm.papers.hanzhong.dadrcnn import PatchNetwork, get_fast_scorer
from landslide_lsm.papers.hanzhong.dense_network import MAX_CALIBRATED_ERROR, DenseNetwork
from landslide_lsm.runtime import running_on

pytestmark = pytest.mark.skipif(bool(find_cuda_error()), reason="needs a CUDA device")

FACTORS = [Factor(f"factor_{index}") for index in range(10)]
BLOCK = np.float32(gaussian_filter(np.random.default_rng(0).normal(size=(10, 68, 68)), (0, 2, 2)))
X = np.moveaxis(sliding_window_view(BLOCK, (9, 9), (1, 2)), 0, 2).reshape(-1, 10, 9, 9)
Y = (X[:, 0].mean((1, 2)) > 0).astype(int)
ALL_CELLS = np.ones((60, 60), bool)


class NetworkWithExtraRelu(PatchNetwork):
    def build_module(self):
        network = super().build_module()
        network.blocks[0].second.append(nn.ReLU())
        return network


def fit_network(network_class=PatchNetwork, **settings):
    with running_on(device="cuda"):
        return network_class(FACTORS, max_epochs=4, **settings).fit(X[:3550], Y[:3550])


def score_with_module_on_cpu(model):
    with running_on(device="cpu"):
        return Network._compute_decision_scores(model, X)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_gpu_scores_match_the_module_on_the_cpu(architecture):
    model = fit_network(architecture=architecture)
    expected = score_with_module_on_cpu(model)
    assert ((expected > 0) == Y).mean() > 0.8
    with running_on(device="cuda"):
        assert isinstance(get_fast_scorer(model), DenseNetwork)
        np.testing.assert_allclose(model.score_block(BLOCK, ALL_CELLS), expected, atol=1e-4)
        np.testing.assert_allclose(model.decision_function(X), expected, atol=1e-4)


@pytest.mark.parametrize(("calibration_slope", "uses_half_precision"), [(0.2, True), (50, False)])
def test_half_precision_keeps_calibrated_scores_within_tolerance(calibration_slope, uses_half_precision):
    def calibrate(decision_scores):
        return expit(calibration_slope * decision_scores)

    model = fit_network()
    with running_on(device="cuda"):
        scores = model.score_block(BLOCK, ALL_CELLS, calibrate)
        assert np.array_equal(scores, model.score_block(BLOCK, ALL_CELLS)) != uses_half_precision
    np.testing.assert_allclose(calibrate(scores), calibrate(score_with_module_on_cpu(model)), atol=MAX_CALIBRATED_ERROR)


def test_modified_network_is_scored_by_its_own_module():
    model = fit_network(NetworkWithExtraRelu)
    with running_on(device="cuda"):
        np.testing.assert_allclose(model.score_block(BLOCK, ALL_CELLS), score_with_module_on_cpu(model), atol=1e-4)


def test_concurrent_fits_equal_single_fits():
    def fit_and_score(seed):
        model = fit_network(seed=seed)
        with running_on(device="cuda"):
            return model.score_block(BLOCK, ALL_CELLS)

    expected = [fit_and_score(seed) for seed in range(3)]
    assert not np.allclose(expected[0], expected[1])
    with ThreadPoolExecutor(12) as pool:
        np.testing.assert_equal(list(pool.map(fit_and_score, [0, 1, 2] * 8)), expected * 8)
