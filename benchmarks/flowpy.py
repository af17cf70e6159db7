"""AvaFrame's com4FlowPy, the peer for runout. It runs in an environment of its own, which `make bench` sets up.

    python flowpy.py DEM ZONES [REACH]     traces the high and very high zones, and prints the seconds of CPU
    python flowpy.py STUDY.toml --out DIR  `lsm map --quick`, then the same into DIR/reach.tif, for trials.py

Its map is the number of sources whose debris gets to each cell.
"""

import subprocess
import sys
import time
import tomllib
from pathlib import Path

import numpy as np
import rasterio
from avaframe.com4FlowPy.flowCoreNumba import calculationNumba

ALPHA_DEG = 25
EXPONENT = 8
MIN_FLUX = 3e-4  # this and MAX_HEAD_M are com4FlowPy's defaults
MAX_HEAD_M = 8848
NODATA = -9999
METRES_PER_DEGREE = 111_200


def trace_runout(elevation: np.ndarray, sources: np.ndarray, cell_m: float) -> np.ndarray:
    variable_parameters = {
        f"var{name}{suffix}": None for name in ("Umax", "Alpha", "Exponent") for suffix in ("Bool", "Array")
    }
    settings = [ALPHA_DEG, EXPONENT, MIN_FLUX, MAX_HEAD_M, NODATA, cell_m, False, False, variable_parameters, False]
    return calculationNumba([elevation, None, sources.astype(float), *settings])[2]


def main(dem_path: str | Path, zones_path: str | Path, output_path: str | Path | None = None) -> None:
    with rasterio.open(dem_path) as file:
        elevation = file.read(1, masked=True).astype(float).filled(NODATA)
        cell_m = file.res[0]
        if file.crs.is_geographic:  # com4FlowPy supports only square cells
            cell_m = METRES_PER_DEGREE * np.sqrt(np.prod(file.res) * np.cos(np.radians(file.bounds.top)))
    with rasterio.open(zones_path) as file:
        sources = file.read(1) >= 4
        profile = file.meta | {"dtype": "float32", "nodata": None}
    trace_runout(elevation[:20, :20], np.ones((20, 20)), cell_m)  # warm-up for JIT compilation
    start_s = time.process_time()
    counts = trace_runout(elevation, sources, cell_m)
    print(time.process_time() - start_s)
    if output_path:
        with rasterio.open(output_path, "w", **profile) as file:
            file.write(counts.astype("float32"), 1)


if __name__ == "__main__":
    if "--out" in sys.argv:
        subprocess.run(["lsm", "map", "--quick", *sys.argv[1:]], check=True)
        output_directory = Path(sys.argv[sys.argv.index("--out") + 1])
        main(
            tomllib.loads(Path(sys.argv[1]).read_text())["dem"]["path"],
            output_directory / "zones.tif",
            output_directory / "reach.tif",
        )
    else:
        main(*sys.argv[1:])
