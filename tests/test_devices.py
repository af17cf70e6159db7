"""Device selection, and what a bare GPU machine needs, tested without a GPU."""

import ast
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from landslide_lsm import InputError, running_on
from landslide_lsm.models.devices import find_cuda_error, select_device
from landslide_lsm.papers.hanzhong.dadrcnn import PatchNetwork, get_fast_scorer

ROOT = Path(__file__).parents[1]
GEOSPATIAL_LIBRARIES = {"affine", "geopandas", "pyogrio", "pyproj", "rasterio", "shapely", "pydantic"}


@pytest.fixture
def unsupported_gpu(monkeypatch):
    """A GPU that torch lists, but has no kernels for."""

    def fail_to_launch(*arguments, **options):
        warnings.warn("Found GPU0 which is of cuda capability 6.1", stacklevel=1)
        raise torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device\nadvice")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", fail_to_launch)
    find_cuda_error.cache_clear()
    yield
    find_cuda_error.cache_clear()


def test_auto_falls_back_to_the_cpu_without_a_warning(unsupported_gpu, recwarn):
    with running_on(device="auto"):
        assert select_device().type == "cpu"
    assert not recwarn


def test_requesting_an_unsupported_gpu_is_an_input_error(unsupported_gpu):
    with running_on(device="cuda"), pytest.raises(InputError, match=r"no kernel image .* device\)\. Use --device cpu"):
        select_device()


def test_gpu_tests_and_benchmark_need_no_geospatial_library_or_recent_syntax():
    code = (
        "import sys; sys.path[:0] = ['tests', 'benchmarks']; import gpu, test_cuda\n"
        "for name, module in list(sys.modules.items()): print(name, vars(module).get('__file__'))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT)
    paths = dict(line.split(" ", 1) for line in output.splitlines())
    assert not GEOSPATIAL_LIBRARIES & paths.keys()
    own_modules = [name for name in paths if name.startswith("landslide_lsm") or name in ("gpu", "test_cuda")]
    assert "landslide_lsm.papers.hanzhong.dense_network" in own_modules
    for name in own_modules:
        tree = ast.parse(Path(ROOT, paths[name]).read_bytes(), name, feature_version=(3, 12))
        assert not any(getattr(node, "is_lazy", False) for node in ast.walk(tree)), name


def test_cached_scorer_is_replaced_by_a_new_fit():
    X = np.random.default_rng(0).random((40, 2, 3, 3), np.float32)
    y = np.arange(40) % 2
    with running_on(device="cpu"):
        model = PatchNetwork(patch=3, max_epochs=1).fit(X, y)
        first_scorer, first_scores = get_fast_scorer(model), model.decision_function(X)
        assert get_fast_scorer(model) is first_scorer
        assert not np.allclose(model.fit(X, 1 - y).decision_function(X), first_scores)
