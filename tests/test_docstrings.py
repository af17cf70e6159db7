"""Every public name has a numpydoc docstring with all parameters and an example; every module has a docstring."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import landslide_lsm

PACKAGE = Path(landslide_lsm.__file__).parent


def parse_docstring_sections(name):
    _, *parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.cleandoc(getattr(landslide_lsm, name).__doc__), flags=re.M)
    return dict(zip(parts[::2], parts[1::2], strict=True))


@pytest.mark.parametrize("name", landslide_lsm.__all__)
def test_every_argument_is_described(name):
    sections = parse_docstring_sections(name)
    text = sections.get("Parameters", "") + sections.get("Attributes", "")
    entries = re.findall(r"^(\S.*?)(?: :.*)?\n {4}\S", text, flags=re.M)
    documented_names = {argument.strip("*\\ ") for entry in entries for argument in entry.split(",")}
    arguments = inspect.signature(getattr(landslide_lsm, name)).parameters.values()
    parameter_names = {argument.name for argument in arguments if argument.kind != argument.VAR_KEYWORD}
    assert parameter_names <= documented_names
    if len(parameter_names) < len(arguments):  # `**settings` may be documented as one entry or key by key
        assert documented_names - parameter_names
    elif "Attributes" not in sections:
        assert documented_names == parameter_names


@pytest.mark.parametrize("name", landslide_lsm.__all__)
def test_docstring_has_an_examples_section(name):
    assert ">>> " in parse_docstring_sections(name)["Examples"]


def test_module_docstrings_are_statements():
    modules = [path for path in PACKAGE.rglob("*.py") if not path.name.startswith("_")]
    docstrings = {path.relative_to(PACKAGE): ast.get_docstring(ast.parse(path.read_bytes())) for path in modules}
    assert [str(path) for path, text in docstrings.items() if not text or "?" in text] == []


def test_package_import_loads_no_heavy_library():
    code = "import sys, landslide_lsm; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "pydantic", "importlib.metadata"} & set(loaded)
