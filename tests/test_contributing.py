"""CONTRIBUTING.md is true: its import order holds, and its three recipes work as written."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import numpy as np
from scipy.ndimage import maximum_filter, minimum_filter
from studies import read_raster, write_study

import landslide_lsm as lsm
from landslide_lsm.factors import stack, terrain
from landslide_lsm.outputs import registry
from landslide_lsm.pipeline import export, model_registry
from landslide_lsm.pipeline import zones as zones_pipeline

GUIDE = (Path(__file__).parents[1] / "CONTRIBUTING.md").read_text("utf-8")
PACKAGE_DIRECTORY = Path(lsm.__file__).parent


def list_imports_by_module():
    """The package's modules that each of its modules imports, lazy imports included, by dotted name."""
    paths = {
        ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts): path
        for path in PACKAGE_DIRECTORY.rglob("[!_]*.py")
    }
    imports_by_module = {}
    for module, path in paths.items():
        names = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
                names |= {source, *(f"{source}.{alias.name}" for alias in node.names)}
            elif isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
        imports_by_module[module] = names & paths.keys()
    return imports_by_module


def test_modules_import_only_from_earlier_rows_of_the_layout():
    layout = GUIDE.partition("## Layout")[2].partition("\n## ")[0]
    package_order = re.findall(r"(?m)^\| `(\w+)/?` \|", layout)
    imports = [(module, source) for module, sources in list_imports_by_module().items() for source in sources]
    assert len(imports) > 100
    assert [
        (module, source)
        for module, source in imports
        if package_order.index(source.split(".")[1]) > package_order.index(module.split(".")[1])
    ] == []


def test_modules_have_no_import_cycle():
    imports_by_module = list_imports_by_module()
    assert set(TopologicalSorter(imports_by_module).static_order()) == imports_by_module.keys()


def execute_recipe(heading, namespace):
    """Run the code blocks under `heading` in a copy of `namespace`, and return that copy."""
    section = GUIDE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    namespace = dict(namespace)
    exec("\n".join(re.findall(r"```python\n(.*?)```", section, re.S)), namespace)
    return namespace


def test_recipe_for_a_terrain_factor(tmp_path, monkeypatch):
    _, derivation = execute_recipe("Adding a terrain factor", vars(terrain))["TERRAIN_DERIVATIONS"]
    for module in stack, export:
        monkeypatch.setattr(module, "TERRAIN_DERIVATIONS", (*terrain.TERRAIN_DERIVATIONS, derivation))
    with lsm.running_on(tile_cells=32):
        lsm.write_factors(write_study(tmp_path), tmp_path / "factors", ["slope", "slope_range"])
    slope, slope_range = (read_raster(tmp_path / "factors" / f"{name}.tif") for name in ("slope", "slope_range"))
    expected = maximum_filter(slope, 7) - minimum_filter(slope, 7)
    np.testing.assert_allclose(slope_range[4:-4, 4:-4], expected[4:-4, 4:-4], atol=1e-4)


def test_recipe_for_an_output(tmp_path, monkeypatch):
    _, output = execute_recipe("Adding an output", vars(registry))["OUTPUTS"]
    outputs = (output, *registry.OUTPUTS)
    for module in registry, zones_pipeline:
        monkeypatch.setattr(module, "OUTPUTS", outputs)
    result = lsm.map_study(write_study(tmp_path), tmp_path / "result", "logistic", quick=True)
    np.testing.assert_array_equal(read_raster(result.folder / "high_zones.tif"), result.zones >= 4)
    lsm.rezone(result.folder, "quantiles")
    assert abs(read_raster(result.folder / "high_zones.tif").mean() - 0.4) < 0.01


def test_recipe_for_a_model(tmp_path, monkeypatch):
    recipe = execute_recipe("Adding a model", {"__name__": __name__})["NAIVE_BAYES"]
    monkeypatch.setitem(model_registry.MODELS, "naive-bayes", lambda: recipe)
    study = write_study(tmp_path)
    result = lsm.map_study(study, tmp_path / "result", "naive-bayes", report=False, trust_maps=False)
    assert result.metrics["auc"] > 0.7
    applied = lsm.predict(result.folder, study, tmp_path / "applied", quick=True)
    np.testing.assert_array_equal(applied.susceptibility, result.susceptibility)
