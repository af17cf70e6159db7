"""Each speed target beside its peer, in one run: make bench [PARTS="targets memory runout models features"]

The part "country" runs only when it is named, as it needs some 30 GB of disk.
Commands are timed from files to files in a process of their own, start-up included. The machine should be quiet.
"""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import networks
import numpy as np
from large_studies import (
    KAGHAN,
    PROVINCE,
    SCRATCH,
    SHARED,
    TEN_MILLION,
    build_crowded_studies,
    build_enlarged_study,
    build_forty_factor_study,
    build_large_outline_study,
    build_mosaic_study,
)
from llvmlite.binding import get_host_cpu_features
from sklearn.svm import SVC
from threadpoolctl import threadpool_info

import landslide_lsm
from landslide_lsm.models.recipe import fit_uncalibrated
from landslide_lsm.pipeline.model_registry import MODELS, resolve_recipe
from landslide_lsm.reporting.paper_reports import get_report_notebook_path
from landslide_lsm.runout.particle_tracking import CHANNEL_PARAMETERS, HILLSLOPE_PARAMETERS
from landslide_lsm.runout.routing import RoutingTerrain, compute_runout_susceptibility, compute_source_density
from landslide_lsm.runtime import map_parallel
from landslide_lsm.sampling.sample_set import load_sample_set

LSM = Path(sys.executable).with_name("lsm")
FLOWPY = Path(sys.prefix) / "flowpy" / "bin" / "python"
# Our network's loops run at the processor's limit, and AVX-512 raises that limit more than it does the peers' speed.
MIN_DADRCNN_SPEEDUP = 6.5 if get_host_cpu_features().get("avx512f") else 4.5

# A child inherits its parent's peak memory, so commands are started from a small intermediate process.
MEASUREMENT_SCRIPT = """import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9)"""


class Cost(NamedTuple):
    seconds: float
    peak_gb: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_gb:.2f} GB"


def measure_command(*command: object, repeat_count: int = 1) -> Cost:
    """The wall time and peak memory of a command: the median of its repeats."""
    runs = [
        subprocess.check_output([sys.executable, "-c", MEASUREMENT_SCRIPT, *map(str, command)]).split()
        for _ in range(repeat_count)
    ]
    return Cost(*np.median(np.array(runs, float), axis=0))


def measure_lsm(*arguments: object, output_directory: str = "out", repeat_count: int = 1) -> Cost:
    shutil.rmtree(SCRATCH / output_directory, ignore_errors=True)  # so that verifying a previous result is not timed
    return measure_command(LSM, *arguments, "--out", SCRATCH / output_directory, repeat_count=repeat_count)


@cache
def measure_reference_forest(study: Path, repeat_count: int = 1) -> Cost:
    return measure_command(
        sys.executable,
        SHARED / "tools" / "usual_forest.py",
        study,
        "--out",
        SCRATCH / "usual",
        repeat_count=repeat_count,
    )


@cache
def measure_province_map(*options: str) -> Cost:
    return measure_lsm("map", build_enlarged_study(*PROVINCE), *options, repeat_count=3 if options else 1)


def measure_seconds(function: Callable, *arguments: object, **options: object) -> float:
    start_s = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start_s


def format_status(is_met: bool) -> str:
    return "holds" if is_met else "**FAILS**"


def measure_svm_speeds() -> tuple[float, float, float]:
    """Return the cells per second of our SVM and scikit-learn's SVC on Kaghan, and the maximum score difference."""
    sample_set, recipe = load_sample_set(KAGHAN), resolve_recipe("svm")
    model = fit_uncalibrated(recipe, sample_set)
    svm, samples = model.estimator, recipe.sampler(sample_set, model.factor_names, np.random.default_rng(0))
    peer = SVC(gamma=svm.gamma_).fit(
        svm.encoder.transform(sample_set.get_values(model.factor_names, samples.cells)), samples.labels
    )
    parts = np.array_split(sample_set.get_values(model.factor_names, sample_set.reference_cells), 8)
    encoded, our_result, peer_result = [svm.encoder.transform(part) for part in parts], [], []
    our_seconds = measure_seconds(our_result.extend, map_parallel(svm.decision_function, parts * 10)) / 10
    their_seconds = measure_seconds(peer_result.extend, map_parallel(peer.decision_function, encoded))
    difference = np.abs(np.concatenate(our_result[: len(parts)]) - np.concatenate(peer_result)).max()
    return len(sample_set.reference_cells) / our_seconds, len(sample_set.reference_cells) / their_seconds, difference


def benchmark_targets() -> Iterator[list]:
    yield ["Work", "Ours", "Peer", "Ratio", "Must"]
    province = build_enlarged_study(*PROVINCE)
    quick, peer = measure_province_map("--quick"), measure_reference_forest(province)
    ratio = peer.seconds / quick.seconds
    yield ["`lsm map --quick`, province", quick, peer, f"{ratio:.1f}x", f"20x: {format_status(ratio >= 20)}"]
    full = measure_province_map()
    ratio = peer.seconds / full.seconds
    yield ["`lsm map`, province", full, peer, f"{ratio:.1f}x", f"6x: {format_status(ratio >= 6)}"]
    quick, peer = measure_lsm("map", KAGHAN, "--quick", repeat_count=5), measure_reference_forest(KAGHAN, 3)
    ratio = peer.seconds / quick.seconds
    yield ["`lsm map --quick`, Kaghan", quick, peer, f"{ratio:.1f}x", f"4x: {format_status(ratio >= 4)}"]
    network = networks.measure_network_speeds()
    speeds = network["cells_a_second"]
    for work, min_speedup, (our_result, peer_result, difference) in [
        (
            "DADRCNN",
            MIN_DADRCNN_SPEEDUP,
            (speeds["ours"], max(speeds["onnx_runtime"], speeds["torch"]), network["largest_score_difference"]),
        ),
        ("`svm`", 20, measure_svm_speeds()),
    ]:
        row = [
            f"{work} mapping, scores within {difference:.0e}",
            f"{our_result:,.0f} cells/s",
            f"{peer_result:,.0f} cells/s",
        ]
        yield [
            *row,
            f"{our_result / peer_result:.1f}x",
            f"{min_speedup}x: {format_status(our_result / peer_result >= min_speedup and difference <= 1e-4)}",
        ]
    help_seconds, torch_seconds = (
        measure_command(LSM, "--help", repeat_count=5).seconds,
        measure_command(sys.executable, "-c", "import torch").seconds,
    )
    yield [
        "`lsm --help`",
        f"{help_seconds:.2f} s",
        f"`import torch`: {torch_seconds:.2f} s",
        "",
        f"no wait for torch: {format_status(help_seconds < torch_seconds / 2)}",
    ]


def benchmark_runout() -> Iterator[list]:
    """We route from every cell, and com4FlowPy from the high and very high zones. Both on one core."""
    yield ["Runout on Kaghan, seconds of CPU", "Ours", "com4FlowPy", "Ratio", "Must"]
    result = landslide_lsm.map_study(KAGHAN, SCRATCH / "starts", quick=True)
    stack = load_sample_set(KAGHAN).stack
    sources = compute_source_density(result.susceptibility, stack, result.model.slope_calibration)
    our_result = []
    with landslide_lsm.running_on(workers=1):
        for _ in range(3):
            start_s = time.process_time()
            compute_runout_susceptibility(
                RoutingTerrain(stack), [HILLSLOPE_PARAMETERS, CHANNEL_PARAMETERS], result.susceptibility, sources
            )
            our_result.append(time.process_time() - start_s)
    peer = [FLOWPY, Path(__file__).with_name("flowpy.py"), stack.layers.study.dem.path, result.folder / "zones.tif"]
    peer_result = float(subprocess.check_output(peer))
    ratio = peer_result / np.median(our_result)
    yield [
        "From the map of starts",
        f"{np.median(our_result):.2f}",
        f"{peer_result:.1f}",
        f"{ratio:.0f}x",
        f"20x: {format_status(ratio >= 20)}",
    ]


def benchmark_models() -> Iterator[list]:
    study = build_enlarged_study(*TEN_MILLION)
    yield [
        "`lsm map --quick`, 10 million cells",
        "Ours",
        f"Ratio to the usual script ({measure_reference_forest(study)})",
        "2x",
    ]
    for name in (name for name, module_name in MODELS.items() if name != "forest" and "hanzhong" not in module_name):
        our_result = measure_lsm("map", study, "--quick", "--model", name)
        ratio = measure_reference_forest(study).seconds / our_result.seconds
        yield [f"`{name}`", our_result, f"{ratio:.1f}x", format_status(ratio >= 2)]


def format_memory_status(cost: Cost, max_gb: float) -> str:
    return f"{max_gb} GB: {format_status(cost.peak_gb <= max_gb)}"


def benchmark_memory() -> Iterator[list]:
    yield ["Work", "Ours", "Must"]
    mosaic_cost = measure_lsm("map", build_mosaic_study(2 * PROVINCE[0], 2 * PROVINCE[1]))
    yield ["`lsm map`, four provinces", mosaic_cost, format_memory_status(mosaic_cost, 2.5)]
    ratio = mosaic_cost.seconds / measure_province_map().seconds
    yield ["The same, against one province", f"{ratio:.1f} times as long", f"4.4: {format_status(ratio <= 4.4)}"]
    forty_factor_cost = measure_lsm("map", build_forty_factor_study())
    yield [
        "`lsm map`, 10 million cells with 40 more factors",
        forty_factor_cost,
        format_memory_status(forty_factor_cost, 1.2),
    ]
    outlines = measure_lsm("map", build_large_outline_study(), "--quick")
    yield ["`lsm map --quick`, 1,000 outlines of 140,000 cells", outlines, format_memory_status(outlines, 1.2)]


def benchmark_country() -> Iterator[list]:
    yield ["Work", "Ours", "Must"]
    shape = 40_000, 50_000
    our_result = measure_lsm("map", build_mosaic_study(*shape), "--quick")
    yield ["`lsm map --quick`, 2 billion cells", our_result, format_memory_status(our_result, 4)]
    ratio = our_result.seconds / np.prod(shape) / (measure_province_map("--quick").seconds / np.prod(PROVINCE))
    yield ["Its time for a cell, over the province's", f"{ratio:.2f}", ""]


def benchmark_features() -> Iterator[list]:
    yield ["Work", "Command", "Python, once imported", "Plain papermill"]
    output_directory, mapped, medium = SCRATCH / "out", SCRATCH / "mapped", build_enlarged_study(*TEN_MILLION)
    landslide_lsm.map_study(KAGHAN, mapped)
    for size, study in {"Kaghan": KAGHAN, "10 million cells": medium}.items():
        for command, function, first in [
            ("map", "map_study", []),
            ("factors", "write_factors", []),
            ("predict", "predict", [mapped]),
            ("compare", "compare", []),
        ]:
            python_seconds = measure_seconds(
                getattr(landslide_lsm, function), *first, study, output_directory / command
            )
            yield [f"`{command}`, {size}", measure_lsm(command, *first, study), f"{python_seconds:.1f} s", ""]
    python_seconds = measure_seconds(landslide_lsm.rezone, mapped, "quantiles")
    yield [
        "`zones`, Kaghan",
        measure_command(LSM, "zones", mapped, "--zones", "captured"),
        f"{python_seconds:.1f} s",
        "",
    ]
    for description, study in build_crowded_studies().items():
        python_seconds = measure_seconds(landslide_lsm.map_study, study, output_directory / "quick", quick=True)
        yield [
            f"`map --quick`, 10 million cells, {description}",
            measure_lsm("map", study, "--quick"),
            f"{python_seconds:.1f} s",
            "",
        ]
    for paper in ("moxi", "hanzhong"):
        python_seconds = measure_seconds(
            landslide_lsm.paper_report, paper, KAGHAN, output_directory / paper, {"quick": True}
        )
        settings = [
            "-p",
            "study",
            KAGHAN,
            "-p",
            "out",
            SCRATCH / paper,
            "-p",
            "quick",
            "True",
            "--no-progress-bar",
            "--log-level",
            "ERROR",
        ]
        papermill_cost = measure_command(
            LSM.with_name("papermill"), get_report_notebook_path(paper), SCRATCH / "run.ipynb", *settings
        )
        yield [
            f"`report {paper}`, Kaghan, quick",
            measure_lsm("report", paper, KAGHAN, "-p", "quick", "true"),
            f"{python_seconds:.1f} s",
            f"{papermill_cost.seconds:.1f} s",
        ]


if __name__ == "__main__":
    if not SHARED.is_dir():
        sys.exit("This needs Kaghan and the peer script in ../shared.")
    kernels = {pool.get("architecture") for pool in threadpool_info() if pool["user_api"] == "blas"}
    print(f"{os.cpu_count()} cores; matrix products use the kernels for {', '.join(map(str, kernels))}")
    for model in ("ensemble", "svm", "forest", "dnn-i-lr"):  # warm-up for JIT compilation
        measure_lsm("map", KAGHAN, "--model", model, *([] if model == "ensemble" else ["--quick"]))
    parts = {
        part.__name__.removeprefix("benchmark_"): part
        for part in (
            benchmark_targets,
            benchmark_memory,
            benchmark_runout,
            benchmark_models,
            benchmark_features,
            benchmark_country,
        )
    }
    failed = False
    for name in sys.argv[1:] or list(parts)[:-1]:
        print()
        for number, row in enumerate(parts[name]()):
            print("|", " | ".join(map(str, row)), "|" + ("" if number else "\n" + "|---" * len(row) + "|"), flush=True)
            failed |= "FAILS" in str(row)
    sys.exit(failed)
