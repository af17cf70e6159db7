"""DADRCNN mapping beside ONNX Runtime and channels-last torch: 10 factors, 9 x 9 patches, all cores.

Ours is timed from a tile's raw factors to its scores. The peers are handed patches that are already cut and prepared,
and each is given its best batch size and its best way of using the cores.
"""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import gaussian_filter
from scoring_speed import Scorer, measure_peer, measure_speed

from landslide_lsm.factors.factor import Factor
from landslide_lsm.papers.hanzhong.dadrcnn import PatchNetwork
from landslide_lsm.runtime import get_runtime, map_parallel, running_on

FACTOR_COUNT, PATCH = 10, 9
PEER_CELLS_PER_CORE = 4096
ONNX_PYTHON = Path(sys.prefix) / "onnxruntime" / "bin" / "python"


def create_torch_scorer(network: torch.nn.Module, thread_count: int) -> Scorer:
    network = network.to(memory_format=torch.channels_last)

    def score(batch: np.ndarray) -> np.ndarray:
        if torch.get_num_threads() != thread_count:
            torch.set_num_threads(thread_count)
        with torch.inference_mode():
            return network(torch.from_numpy(batch)).numpy()

    return score


def measure_onnx_runtime(network: torch.nn.Module, patches: np.ndarray, core_count: int) -> tuple[float, np.ndarray]:
    """Export `network`, and run `measure_peer` on it in the environment of ONNX Runtime."""
    program = torch.onnx.export(network, (torch.from_numpy(patches[:8]),), dynamic_shapes=[{0: "cells"}], verbose=False)
    with TemporaryDirectory() as directory:
        program.save(Path(directory, "model.onnx"))
        np.save(Path(directory, "patches.npy"), patches)
        command = [ONNX_PYTHON, Path(__file__).with_name("onnx_peer.py"), directory, str(core_count)]
        return float(subprocess.check_output(command)), np.load(Path(directory, "scores.npy"))


def measure_network_speeds() -> dict:
    """Return the throughput of each implementation in cells per second, and the maximum score difference."""
    workers, tile_size = get_runtime().workers, get_runtime().tile_cells
    noise = np.random.default_rng(0).normal(size=(FACTOR_COUNT, tile_size + PATCH - 1, tile_size + PATCH - 1))
    tile, prediction_mask = gaussian_filter(noise, (0, 3, 3)).astype(np.float32), np.ones((tile_size, tile_size), bool)
    rows, columns = np.divmod(np.arange(min(workers * PEER_CELLS_PER_CORE, tile_size * tile_size)), tile_size)
    patches = np.moveaxis(sliding_window_view(tile, (PATCH, PATCH), (1, 2)), 0, 2)[rows, columns]
    with running_on(device="cpu"):
        model = PatchNetwork([Factor(f"factor_{n}") for n in range(FACTOR_COUNT)], patch=PATCH, max_epochs=3)
        model.fit(patches, (patches[:, :3].mean((1, 2, 3)) > 0).astype(int))
        score_tile = partial(model.score_block, prediction_mask=prediction_mask)
        our_speed, our_scores = measure_speed(lambda: np.concatenate(list(map_parallel(score_tile, [tile] * workers))))

    prepared = np.ascontiguousarray(model.prepare_inputs(patches))
    channels_last = torch.from_numpy(prepared).contiguous(memory_format=torch.channels_last).numpy()
    peers = {
        "onnx_runtime": measure_onnx_runtime(model.load_trained_module(), prepared, workers),
        "torch": measure_peer(partial(create_torch_scorer, model.load_trained_module()), channels_last, workers),
    }
    speeds = {"ours": our_speed} | {name: speed for name, (speed, _) in peers.items()}
    difference = max(float(np.abs(our_scores[: len(prepared)] - scores).max()) for _, scores in peers.values())
    return {
        "cells_a_second": {name: round(speed) for name, speed in speeds.items()},
        "times_faster": round(speeds["ours"] / max(speeds[name] for name in peers), 2),
        "largest_score_difference": difference,
        "cores": workers,
    }


if __name__ == "__main__":
    print(json.dumps(measure_network_speeds(), indent=2))
