"""DADRCNN on a GPU, beside `torch.compile` on that GPU and two cores of its host: python benchmarks/gpu.py

It uses simulated factors, 10 of them in 9 x 9 patches, and needs no geospatial library. Ours is timed on two worker
threads, from a tile's raw factors on the host to calibrated scores on the host. The peer runs in half precision at its
best batch size, on patches that are already prepared, cut and on the device. Exits with status 1 if a limit is missed.
"""

import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import gaussian_filter
from scipy.special import expit

from landslide_lsm.factors.factor import Factor
from landslide_lsm.metrics import compute_percentile_ranks
from landslide_lsm.models.calibration import fit_calibration
from landslide_lsm.papers.hanzhong.dadrcnn import PatchNetwork
from landslide_lsm.runtime import get_runtime, running_on

FACTOR_COUNT, PATCH, WORKER_COUNT = 10, 9, 2
SAMPLE_COUNT, EPOCH_COUNT = 4000, 20
PEER_BATCH_SIZES = (4096, 16384, 65536)


def measure_seconds(function: Callable[[], object], repeat_count: int) -> float:
    """The median wall time of `function`, after one call that warms up."""
    durations = []
    for _ in range(1 + repeat_count):
        start_s = time.perf_counter()
        function()
        torch.cuda.synchronize()
        durations.append(time.perf_counter() - start_s)
    return median(durations[1:])


def run_on_workers(function: Callable[[], object], call_count: int, device: str) -> None:
    def run_once(_: int) -> None:
        with running_on(device=device):
            function()

    with ThreadPoolExecutor(WORKER_COUNT) as pool:
        list(pool.map(run_once, range(call_count)))


def measure_peer_rate(model: PatchNetwork, patches: np.ndarray) -> float:
    """Cells a second of the module under `torch.compile`, with cuDNN free to choose its fastest algorithms."""
    module = model.load_trained_module().to("cuda", torch.float16, memory_format=torch.channels_last)
    compiled_module = torch.compile(module, dynamic=False)
    inputs = torch.as_tensor(model.prepare_inputs(patches)).to("cuda", torch.float16, memory_format=torch.channels_last)

    def score_all(batch_size: int) -> None:
        for batch in inputs.split(batch_size) * 8:
            compiled_module(batch)

    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, benchmark=True):
        return 8 * len(inputs) / min(measure_seconds(partial(score_all, size), 5) for size in PEER_BATCH_SIZES)


def main() -> None:
    rng = np.random.default_rng(0)
    tile_size = get_runtime().tile_cells
    noise = rng.normal(size=(FACTOR_COUNT, tile_size + PATCH - 1, tile_size + PATCH - 1))
    tile, all_cells = np.float32(gaussian_filter(noise, (0, 3, 3))), np.ones((tile_size, tile_size), bool)
    patches = np.moveaxis(sliding_window_view(tile, (PATCH, PATCH), (1, 2)), 0, 2).reshape(
        -1, FACTOR_COUNT, PATCH, PATCH
    )
    X = patches[rng.permutation(len(patches))[:SAMPLE_COUNT]]
    y = (rng.random(len(X)) < expit(10 * X[:, :3].mean((2, 3)).sum(1))).astype(int)
    factors = [Factor(f"factor_{index}") for index in range(FACTOR_COUNT)]

    def fit_network() -> PatchNetwork:
        return PatchNetwork(factors, patch=PATCH, max_epochs=EPOCH_COUNT, patience=EPOCH_COUNT).fit(X, y)

    with running_on(device="cuda"):
        model = fit_network()
    with running_on(device="cpu"):
        cpu_scores = model.score_block(tile, all_cells)
        calibration = fit_calibration(
            compute_percentile_ranks(model.decision_function(X[y == 1]), cpu_scores), cpu_scores
        )

    def score_tile() -> np.ndarray:
        return calibration(model.score_block(tile, all_cells, calibration))

    with running_on(device="cuda"):
        max_error = np.abs(score_tile() - calibration(cpu_scores)).max()
    rates, training_seconds = {}, {}
    for device, tile_count, repeat_count in ("cpu", 4, 1), ("cuda", 200, 5):
        score_seconds = measure_seconds(partial(run_on_workers, score_tile, tile_count, device), repeat_count)
        rates[device] = tile_count * tile_size**2 / score_seconds
        fit_folds = partial(run_on_workers, fit_network, WORKER_COUNT, device)
        training_seconds[device] = measure_seconds(fit_folds, repeat_count)
    peer_rate = measure_peer_rate(model, patches)
    cpu_seconds, gpu_seconds = training_seconds["cpu"], training_seconds["cuda"]
    training_ratio = cpu_seconds / gpu_seconds

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"Cells a second: GPU {rates['cuda']:,.0f}, torch.compile {peer_rate:,.0f}, two cores {rates['cpu']:,.0f}")
    print(f"Over torch.compile: {rates['cuda'] / peer_rate:.1f}. Largest error of a calibrated score: {max_error:.5f}")
    print(f"Two fits of {EPOCH_COUNT} epochs: GPU {gpu_seconds:.2f} s, two cores {cpu_seconds:.1f} s")
    print(f"Training over two cores: {training_ratio:.1f}")
    sys.exit(int(rates["cuda"] < max(5e6, peer_rate) or max_error > 0.002 or training_ratio < 10))


if __name__ == "__main__":
    main()
