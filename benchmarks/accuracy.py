"""The tables of the manual: make accuracy [PARTS="models referee trials reach clips"]"""

import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter

import landslide_lsm as lsm
from landslide_lsm.config.study import Layer
from landslide_lsm.data.layers import load_layers
from landslide_lsm.io.writers import write_raster
from landslide_lsm.pipeline.model_registry import MODELS

SHARED = Path(__file__).resolve().parents[2] / "shared"
AREAS = ["ecuador", "gerecse"]  # small ones, since the patch networks take minutes on a large inventory
SEEDS = 2
EQUAL_INPUTS = {"factors": "usual", "sampler": "balanced"}


def compare_model(model: str, **inputs: str) -> pd.DataFrame:
    """Return the comparison row of `model` for each area."""
    return pd.concat(lsm.compare(SHARED / "data" / area, models=model, seeds=SEEDS, **inputs) for area in AREAS)


def print_model_table() -> None:
    """Print each model's AUC from `lsm.compare`, with its default inputs and with equal inputs."""
    print("| Model |", " | ".join(AREAS), "| Mean | Mean on equal inputs |")
    print("|---|" + "--:|" * (len(AREAS) + 2))
    for name in MODELS:
        with lsm.running_on(workers=1, device="cpu"):
            default_scores = compare_model(name)
            equal_input_scores = compare_model(name, **EQUAL_INPUTS)
        cells = [f"{row.auc:.3f} ± {row.auc_sd:.3f}" for row in default_scores.itertuples()]
        print(
            f"| `{name}` |",
            " | ".join(cells),
            f"| {default_scores.auc.mean():.3f} | {equal_input_scores.auc.mean():.3f} |",
            flush=True,
        )
    print(f"That took {time.process_time() / 60:.0f} minutes of CPU time.")


def run_external_tool(tool: str, *arguments: str, areas: str = "", command: str = "lsm map --quick") -> None:
    """Run an external evaluation tool on the real areas, with `command` as the mapping command."""
    area_paths = [SHARED / "data" / area for area in areas.split()]
    studies = [path if path.suffix else path / "study.toml" for path in area_paths]
    studies = studies or sorted((SHARED / "data").glob("*/study.toml"))
    print(tool, *arguments, flush=True)
    subprocess.run([sys.executable, SHARED / "tools" / tool, *arguments, *studies, "--command", command], check=True)


def run_referee() -> None:
    """Print the default model's AUC on all ten areas."""
    run_external_tool("referee.py")


def run_trials() -> None:
    """Evaluate the default model under inventory gaps, sampling bias, other seeds and a temporal split."""
    run_external_tool("trials.py", "gap", areas="ecuador kaghan inje iburi gorkha scottsburg")
    run_external_tool("trials.py", "bias", areas="kaghan inje iburi")
    run_external_tool("trials.py", "seeds")
    run_external_tool("trials.py", "later", areas="kaghan swiss_storms")


def run_runout_trials() -> None:
    """Evaluate held-out toes on our runout map and on com4FlowPy's."""
    peer = f"{Path(sys.prefix, 'flowpy', 'bin', 'python')} {Path(__file__).with_name('flowpy.py')}"
    for command in "lsm map", peer:
        run_external_tool("trials.py", "reach", areas="kaghan iburi olivares/outlines.toml", command=command)


def build_clip_masks(elevation: np.ndarray, valid_mask: np.ndarray) -> dict[str, np.ndarray]:
    """Return keep masks: the central 60% of each axis, the lower half by elevation, and all but 2% in random voids."""
    in_ranges = [
        (index > np.quantile(index[valid_mask], 0.2)) & (index < np.quantile(index[valid_mask], 0.8))
        for index in np.indices(elevation.shape)
    ]
    noise = gaussian_filter(np.random.default_rng(0).normal(size=elevation.shape), 3)
    return {
        "rectangle": in_ranges[0] & in_ranges[1],
        "valleys": elevation < np.median(elevation[valid_mask]),
        "voids": noise < np.quantile(noise, 0.98),
    }


def measure_clips() -> None:
    """Map clipped DEMs, and count cells whose runout zone is high with the full DEM but low with the clipped one."""
    print("| Area | Clip | Threatened cells called low | Low and assessed | Ground below an edge |")
    for area in "kaghan", "gorkha", "iburi", "inje", "ecuador":
        study = lsm.read_study(SHARED / "data" / area)
        layers = load_layers(study)
        elevation = np.asarray(layers.elevation)
        whole_zones = lsm.map_study(study, report=False, trust_maps=False).images["reach_zones"]
        for name, keep_mask in build_clip_masks(elevation, np.asarray(layers.valid_mask)).items():
            with TemporaryDirectory() as directory:
                dem_path = Path(directory, "dem.tif")
                write_raster(dem_path, np.where(keep_mask, elevation, np.nan), layers.grid)
                clipped = lsm.map_study(study.model_copy(update={"dem": Layer(path=dem_path)}), report=False)
            is_threatened = keep_mask & (whole_zones >= 4)
            is_low = clipped.images["reach_zones"][is_threatened] <= 2
            is_assessed = clipped.images["applicability"][is_threatened] == 1
            fractions = (
                is_low.mean(),
                (is_low & is_assessed).mean(),
                clipped.metrics["applicability"]["below_edge_share"],
            )
            print(f"| {area} | {name} |", " | ".join(f"{fraction:.1%}" for fraction in fractions), "|", flush=True)


PARTS = {
    "models": print_model_table,
    "referee": run_referee,
    "trials": run_trials,
    "reach": run_runout_trials,
    "clips": measure_clips,
}

if __name__ == "__main__":
    if not SHARED.is_dir():
        sys.exit("This needs the real areas and the outside tools in ../shared.")
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"There is no part {unknown.pop()!r}. Choose from {', '.join(PARTS)}.")
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
