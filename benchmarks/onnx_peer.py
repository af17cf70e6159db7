"""ONNX Runtime, a peer for DADRCNN. It runs in an environment of its own, which `make bench` sets up.

    python onnx_peer.py DIRECTORY CORE_COUNT

It scores DIRECTORY/patches.npy with DIRECTORY/model.onnx, writes DIRECTORY/scores.npy, and prints the cells a second.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from scoring_speed import Scorer, measure_peer


def create_onnx_scorer(model_path: Path, thread_count: int) -> Scorer:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    session = onnxruntime.InferenceSession(model_path, options, providers=["CPUExecutionProvider"])
    return lambda batch: session.run(None, {session.get_inputs()[0].name: batch})[0]


if __name__ == "__main__":
    directory, core_count = Path(sys.argv[1]), int(sys.argv[2])
    create_scorer = partial(create_onnx_scorer, directory / "model.onnx")
    speed, scores = measure_peer(create_scorer, np.load(directory / "patches.npy"), core_count)
    np.save(directory / "scores.npy", scores)
    print(speed)
