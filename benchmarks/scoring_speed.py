"""Timing for networks.py. It needs only numpy, so that a peer in another environment is timed by the same code."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

BATCH_SIZES = (32, 128, 512)

type Scorer = Callable[[np.ndarray], np.ndarray]


def measure_speed(compute_scores: Callable[[], np.ndarray]) -> tuple[float, np.ndarray]:
    """Return the cells a second of the fastest of three calls, and the scores."""
    seconds = []
    for _ in range(3):
        start_s = time.perf_counter()
        scores = compute_scores()
        seconds.append(time.perf_counter() - start_s)
    return len(scores) / min(seconds), scores


def score_batches(scorer: Scorer, batches: list[np.ndarray], caller_count: int) -> np.ndarray:
    """Score `batches` from `caller_count` threads."""
    with ThreadPoolExecutor(caller_count) as pool:
        return np.concatenate(list(pool.map(scorer, batches)))


def measure_peer(
    create_scorer: Callable[[int], Scorer], patches: np.ndarray, core_count: int
) -> tuple[float, np.ndarray]:
    """Return a peer's highest speed over all configurations, and its scores, with a row for each configuration.

    `create_scorer` takes the number of threads that the peer may use within one batch.
    """
    measurements = []
    for thread_count, caller_count in {(core_count, 1), (1, core_count)}:
        scorer = create_scorer(thread_count)
        for batch_size in BATCH_SIZES:
            batches = np.split(patches, len(patches) // batch_size)
            measurements.append(measure_speed(partial(score_batches, scorer, batches, caller_count)))
    speeds, scores = zip(*measurements, strict=True)
    return max(speeds), np.array(scores)
