"""Simulated platform differences: Windows, macOS and restricted environments."""

import codecs
import ntpath
import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing

import pandas as pd
import pytest
import rasterio
from commands import LSM
from studies import ROCK, write_study

from landslide_lsm import map_study, rezone, write_factors


def run_process(*command, **environment):
    return subprocess.run(command, capture_output=True, env=os.environ | environment)


def run_main(statement, **environment):
    """Run the entry point of `lsm` in a subprocess, with `statement` as its command."""
    code = f"from landslide_lsm.cli import main\ndef app(): {statement}\nmain.app = app\nmain.main()"
    return run_process(sys.executable, "-c", code, **environment)


def test_rezone_across_drives_and_portable_file_encodings(tmp_path, monkeypatch):
    output_directory = map_study(write_study(tmp_path), tmp_path / "out", "logistic", quick=True).folder
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "relpath", lambda path, start: ntpath.relpath(f"D:{path}", f"C:{start}"))
        assert rezone(output_directory, "quantiles").area_share.tolist() == pytest.approx([0.2] * 5, abs=0.01)
    assert {path.read_bytes()[:3] for path in output_directory.glob("*.csv")} == {codecs.BOM_UTF8}
    for path in output_directory.glob("*.tif"):
        with rasterio.open(path) as file:
            assert file.profile["compress"] == "deflate"


@pytest.mark.parametrize("code_page", ["gbk", "cp1251"])
def test_console_with_legacy_encoding(tmp_path, code_page):
    process = run_process(LSM, "check", write_study(tmp_path, factors={"岩性 ά": ROCK}), PYTHONIOENCODING=code_page)
    assert process.returncode == 0, process.stderr
    assert "km2 can be mapped" in process.stdout.decode(code_page), process.stderr


def test_foreign_proj_data_is_ignored(tmp_path):
    with closing(sqlite3.connect(tmp_path / "proj.db")) as database:
        database.execute("CREATE TABLE metadata (key, value)")
    process = run_process(LSM, "check", write_study(tmp_path), PROJ_LIB=str(tmp_path), PROJ_DATA=str(tmp_path))
    assert process.returncode == 0, process.stderr
    assert b"EPSG:32643" in process.stdout, process.stderr
    assert not process.stderr, process.stderr


def test_unwritable_jit_cache_directory(tmp_path):
    (tmp_path / "kernel.py").write_text(
        "from landslide_lsm.runtime import jit_compile\ntwice = jit_compile(lambda x: 2 * x)"
    )
    (tmp_path / "__pycache__").touch()  # a file in place of every cache directory
    unwritable_paths = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(tmp_path / "__pycache__"))
    process = run_process(
        sys.executable, "-c", "import kernel; print(kernel.twice(21))", PYTHONPATH=str(tmp_path), **unwritable_paths
    )
    assert process.stdout.strip() == b"42", process.stderr


@pytest.mark.parametrize(
    ("failure", "status"),
    [("bytes(1 << 60)", 2), ("raise RuntimeError('CUDA out of memory')", 2), ("raise RuntimeError('a bug')", 1)],
)
def test_out_of_memory_exit_status(failure, status):
    process = run_main(failure)
    assert process.returncode == status
    assert (b"cell_size" in process.stderr, b"Traceback" in process.stderr) == (status == 2, status == 1)


LIBRARY_WARNING = "import logging, numpy; numpy.log([0]); logging.getLogger('matplotlib').warning('font cache')"
DRAW_TEXT = "import io, matplotlib.figure as m; f = m.Figure(); f.text(0, 0, {!a}); f.savefig(io.BytesIO())"


@pytest.mark.parametrize(
    ("statement", "python_warnings", "stderr_pattern"),
    [
        (LIBRARY_WARNING, "", ""),
        (LIBRARY_WARNING, "default", "(?s).*RuntimeWarning: divide by zero.*font cache.*"),
        (DRAW_TEXT.format("slope"), "", ""),
        (DRAW_TEXT.format("\U0010fffc\U0010fffd"), "", "Warning: no installed font .*\n"),
    ],
    ids=["hidden", "requested", "font present", "font missing"],
)
def test_library_warnings_are_hidden_except_a_missing_font(statement, python_warnings, stderr_pattern):
    process = run_main(statement, PYTHONWARNINGS=python_warnings)
    assert process.returncode == 0, process.stderr
    assert re.fullmatch(stderr_pattern, process.stderr.decode())


def test_named_factors_accumulate_in_output_directory(tmp_path):
    study = write_study(tmp_path, factors={"=rock": ROCK})
    for name in ["=rock", "aspect", "=rock", "slope"]:
        write_factors(study, tmp_path / "out", [name])
    assert {path.stem for path in (tmp_path / "out").glob("*.tif")} == {"=rock", "aspect", "slope"}
    class_table = pd.read_csv(tmp_path / "out" / "classes.csv")
    assert class_table.factor.tolist() == ["'=rock"] * 3
    assert class_table.value.tolist() == [1, 2, 3]
