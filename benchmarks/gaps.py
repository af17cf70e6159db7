"""The table of false and detected gaps in docs/inventories.md: python benchmarks/gaps.py"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter

from landslide_lsm.sampling.sample_set import FeatureCache, SampleSet, compute_surveyed_mask, load_sample_set

DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"
SIMULATION_AREAS = ["gorkha", "scottsburg"]
SIMULATION_SEED_COUNT = 10
CLUSTER_SIGMA_FRACTION = 0.025  # of the side of the area
CLUSTERINGS = [(200, 1), (200, 5), (1000, 5), (1000, 20), (200, 20)]  # landslide count, mean cluster size
REMOVAL_AREAS = ["ecuador", "kaghan", "inje", "iburi", "gorkha", "scottsburg"]
REMOVED_FRACTIONS = [0.5, 0.2]


def compute_gap_fraction(sample_set: SampleSet, cells: np.ndarray) -> float:
    """The fraction of `cells` that lie in a gap of `sample_set`."""
    return 1 - float(compute_surveyed_mask(sample_set).flat[cells].mean())


def simulate_inventory(
    sample_set: SampleSet, slope_deg: np.ndarray, count: int, cluster_size: int, seed: int
) -> SampleSet:
    """Return `sample_set` with a complete, simulated inventory: a Thomas process weighted by squared slope."""
    rng = np.random.default_rng(seed)
    density = np.nan_to_num(slope_deg.astype(float)) ** 2 * np.asarray(sample_set.stack.layers.surveyed_mask)
    if cluster_size > 1:
        parents = rng.poisson(count / cluster_size / sample_set.surveyed_cell_count, density.shape)
        density *= gaussian_filter(
            parents.astype(float), CLUSTER_SIGMA_FRACTION * np.sqrt(sample_set.surveyed_cell_count)
        )
    cells = rng.choice(density.size, count, p=density.ravel() / density.sum())
    landslides = pd.DataFrame({"cell": cells, "year": np.nan})
    landslide_cells = landslides[["cell"]].reset_index(names="landslide")
    return replace(
        sample_set,
        feature_cache=FeatureCache(sample_set.stack, np.r_[sample_set.reference_cells, cells]),
        landslides=landslides,
        landslide_cells=landslide_cells,
    )


def compute_detected_fractions(sample_set: SampleSet, removed_fraction: float) -> list[float]:
    """Remove the landslides on each of the four sides in turn. Returns the fraction of those that lie in a gap."""
    cells = sample_set.landslides.cell.to_numpy()
    rows, columns = np.divmod(cells, sample_set.stack.grid.shape[1])
    reference_mask = np.ones(len(sample_set.reference_cells), bool)
    keep_masks = [position > np.quantile(position, removed_fraction) for position in (rows, -rows, columns, -columns)]
    return [
        compute_gap_fraction(sample_set.select_by_masks(keep_mask, reference_mask), cells[~keep_mask])
        for keep_mask in keep_masks
    ]


def main() -> None:
    """Print the area in gaps for real and simulated inventories, and how much of a removed part is detected."""
    sample_sets = {
        path.parent.name: load_sample_set(path, incomplete=True) for path in DATA_DIRECTORY.glob("*/study.toml")
    }
    for area, sample_set in sorted(sample_sets.items()):
        print(
            f"{area}: {compute_gap_fraction(sample_set, sample_set.reference_cells):.1%} of the area in gaps",
            flush=True,
        )
    slopes_deg = {area: sample_sets[area].stack.read(["slope"])[0] for area in SIMULATION_AREAS}
    for count, cluster_size in CLUSTERINGS:
        fractions = [
            compute_gap_fraction(
                simulate_inventory(sample_sets[area], slope_deg, count, cluster_size, seed),
                sample_sets[area].reference_cells,
            )
            for area, slope_deg in slopes_deg.items()
            for seed in range(SIMULATION_SEED_COUNT)
        ]
        print(f"{count} simulated landslides in clusters of {cluster_size}: {np.mean(fractions):.1%}", flush=True)
    for fraction in REMOVED_FRACTIONS:
        detected_fraction = np.mean([compute_detected_fractions(sample_sets[area], fraction) for area in REMOVAL_AREAS])
        print(f"{fraction:.0%} of the landslides removed from one side: {detected_fraction:.1%} of them in a gap")


if __name__ == "__main__":
    if not DATA_DIRECTORY.is_dir():
        sys.exit("This needs the real areas in ../shared.")
    main()
