"""Atomic output: an interrupted or failed run never loses or mixes results, or modifies the user's files."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from landslide_lsm.errors import InputError
from landslide_lsm.outputs.result_directory import (
    compute_sha256,
    list_relative_file_names,
    stage_output_directory,
    use_scratch_directory,
)
from landslide_lsm.raster.lazy_raster import DiskRaster
from landslide_lsm.runtime import running_on

OLD_FILES = {"map.tif": "old", "report.html": "old", "model/old.json": "old"}
NEW_FILES = {"map.tif": "new", "zones.csv": "new", "model/new.json": "new"}
USER_FILES = {"notes.txt": "mine", "model/notes.txt": "mine"}
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")

MANIFEST = ".lsm-files-map.json"


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def commit_files(output_directory, files, inputs=()):
    with stage_output_directory(output_directory, inputs, overwrite=True) as staging_directory:
        write_files(staging_directory, files)


def read_files(output_directory):
    return {
        name: (output_directory / name).read_text()
        for name in list_relative_file_names(output_directory)
        if name != MANIFEST
    }


def run_in_subprocess(output_directory, code):
    prelude = "import os, sys\nfrom landslide_lsm.outputs.result_directory import InputError, stage_output_directory\n"
    prelude += "output_directory = sys.argv[1]\n"
    return subprocess.run([sys.executable, "-c", prelude + code, output_directory], capture_output=True, text=True)


@pytest.fixture
def output_directory(tmp_path):
    commit_files(tmp_path / "out", OLD_FILES)
    write_files(tmp_path / "out", USER_FILES)
    return tmp_path / "out"


def test_only_managed_files_and_sidecars_are_replaced(output_directory):
    write_files(output_directory, {"map.tif.aux.xml": "", "map.tif.ovr": "", "dem.tif.ovr": "mine"})
    commit_files(output_directory, NEW_FILES)
    assert read_files(output_directory) == NEW_FILES | USER_FILES | {"dem.tif.ovr": "mine"}


def test_empty_directories_and_orphaned_sidecars_are_removed(tmp_path):
    commit_files(tmp_path, {"maps/a/map.tif": "old"})
    (tmp_path / "maps/a/map.tif").rename(tmp_path / "maps/a/map.tif.ovr")
    commit_files(tmp_path, {"map.tif": "new"})
    assert {path.name for path in tmp_path.iterdir()} == {MANIFEST, "map.tif"}


def test_copied_result_in_working_directory_is_replaceable(output_directory, monkeypatch):
    monkeypatch.chdir(
        shutil.copytree(output_directory, output_directory.with_name("копия"), copy_function=shutil.copyfile)
    )
    commit_files(".", NEW_FILES)
    assert read_files(Path()) == NEW_FILES | USER_FILES


@pytest.mark.parametrize("name", ["notes.txt", "notes.txt/inner", "model", "map.tif"])
def test_name_conflict_is_rejected_on_entry_and_on_commit(output_directory, name):
    write_files(output_directory, {"map.tif": "edited"})
    before = read_files(output_directory)
    with pytest.raises(InputError, match="would overwrite"), stage_output_directory(output_directory, [], names=[name]):
        pytest.fail("the work began")
    with pytest.raises(InputError, match="would overwrite"):
        commit_files(output_directory, {name: "new"})
    assert read_files(output_directory) == before


def test_discarding_outputs_is_rejected_on_entry(output_directory):
    with (
        pytest.raises(InputError, match="result's model, report.html, and not"),
        stage_output_directory(output_directory, [], names=["map.tif"]),
    ):
        pytest.fail("the work began")
    assert read_files(output_directory) == OLD_FILES | USER_FILES


def test_edited_deleted_optional_and_input_files_do_not_count_as_discarded(output_directory):
    write_files(output_directory, {"report.html": "edited"})
    with stage_output_directory(output_directory, [output_directory / "model"], optional_names=["map.tif"]):
        pass
    assert read_files(output_directory) == USER_FILES | {"report.html": "edited", "model/old.json": "old"}
    (output_directory / "model/old.json").unlink()
    with stage_output_directory(output_directory, []):
        pass
    assert read_files(output_directory) == USER_FILES | {"report.html": "edited"}


def test_edited_file_is_never_removed(output_directory):
    write_files(output_directory, {"report.html": "edited"})
    commit_files(output_directory, NEW_FILES)
    assert read_files(output_directory) == NEW_FILES | USER_FILES | {"report.html": "edited"}


def test_geopackage_open_for_editing_is_not_replaced(tmp_path):
    commit_files(tmp_path, {"units.gpkg": "old"})
    write_files(tmp_path, {"units.gpkg-wal": "edits"})
    with pytest.raises(InputError, match="units.gpkg"):
        commit_files(tmp_path, {"units.gpkg": "new"})


@pytest.mark.parametrize("name", [*OLD_FILES, "map.tif.ovr"])
def test_locked_file_on_windows_preserves_the_previous_result(output_directory, monkeypatch, name):
    def simulate_windows_lock(function):
        def raise_if_locked(*paths, **options):
            if output_directory / name in map(Path, paths):
                raise PermissionError(13, "it is being used by another process", str(output_directory / name))
            return function(*paths, **options)

        return raise_if_locked

    write_files(output_directory, {"map.tif.ovr": "left by a GIS"})
    before = read_files(output_directory)
    with monkeypatch.context() as patch:
        for function in ["unlink", "remove", "rename", "replace"]:
            patch.setattr(os, function, simulate_windows_lock(getattr(os, function)))
        with pytest.raises(InputError, match=f"{name}: .*stays as it was. Close it"):
            commit_files(output_directory, NEW_FILES)
    assert read_files(output_directory) == before
    assert [path.name for path in output_directory.glob(".*")] == [MANIFEST]
    commit_files(output_directory, NEW_FILES)
    assert read_files(output_directory) == NEW_FILES | USER_FILES


def test_managed_file_used_as_input_is_preserved(output_directory):
    write_files(output_directory, {"map.tif.aux.xml": "class names"})
    inputs = [output_directory / "map.tif", output_directory / "map.tif.aux.xml", output_directory / "model"]
    with pytest.raises(InputError, match="map.tif"):
        commit_files(output_directory, NEW_FILES, inputs)
    commit_files(output_directory, {"zones.csv": "new"}, inputs)
    assert read_files(output_directory).keys() == {
        "zones.csv",
        "map.tif",
        "map.tif.aux.xml",
        "model/old.json",
        *USER_FILES,
    }
    commit_files(output_directory, NEW_FILES)
    assert read_files(output_directory) == NEW_FILES | USER_FILES


def test_keep_stages_a_copy_of_the_result(output_directory):
    with stage_output_directory(
        output_directory, [output_directory / "model"], keep_existing=True
    ) as staging_directory:
        assert read_files(staging_directory) == OLD_FILES
        write_files(staging_directory, {"map.tif": "new"})
        (staging_directory / "report.html").unlink()
        assert (output_directory / "map.tif").read_text() == "old"
    assert read_files(output_directory) == USER_FILES | {"map.tif": "new", "model/old.json": "old"}


@posix_only
def test_files_outside_the_directory_are_not_modified(output_directory, tmp_path):
    write_files(tmp_path, {"elsewhere/new.json": "mine"})
    other = tmp_path / "elsewhere/new.json"
    (output_directory / "linked").symlink_to(other.parent)
    names = ["../elsewhere/new.json", str(other), "linked/new.json"]
    (output_directory / MANIFEST).write_text(json.dumps(dict.fromkeys(names, compute_sha256(other))))
    commit_files(output_directory, {"zones.csv": "new"})
    with pytest.raises(InputError, match="linked"):
        commit_files(output_directory, {"linked/more.json": "new"})
    assert read_files(other.parent) == {"new.json": "mine"}


def test_corrupt_manifest_and_invalid_directory_are_rejected(output_directory):
    with pytest.raises(InputError, match="cannot be written"):
        commit_files(output_directory / "notes.txt", NEW_FILES)
    (output_directory / MANIFEST).write_text("[")
    with pytest.raises(InputError, match="damaged"):
        commit_files(output_directory, NEW_FILES)
    assert read_files(output_directory) == OLD_FILES | USER_FILES


def test_failed_run_leaves_no_directory(tmp_path):
    with pytest.raises(InputError), stage_output_directory(tmp_path / "a" / "b", []) as staging_directory:
        write_files(staging_directory, NEW_FILES)
        raise InputError("dem.tif", "it is missing", "")
    assert not list(tmp_path.iterdir())


def test_concurrent_run_is_rejected(output_directory):
    with stage_output_directory(output_directory, [], overwrite=True) as staging_directory:
        write_files(staging_directory, NEW_FILES)
        for _ in range(2):  # the first rejection must not release the lock
            assert (
                "another run is writing"
                in run_in_subprocess(output_directory, "with stage_output_directory(output_directory, []): pass").stderr
            )
    assert read_files(output_directory) == NEW_FILES | USER_FILES


KILLED_AT_STEP = """
def kill_at_step(event, arguments):
    global steps
    if event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir") and (steps := steps - 1) == 0:
        os.kill(os.getpid(), 9)
steps = {step}
sys.addaudithook(kill_at_step)
with stage_output_directory(output_directory, [], overwrite=True) as staging_directory:
    (staging_directory / "model").mkdir()
    for name, text in {files}.items():
        (staging_directory / name).write_text(text)
"""


@posix_only
def test_commit_is_atomic_under_sigkill_at_every_step(output_directory):
    recovered_versions = []
    for step in range(1, 100):
        copy_directory = shutil.copytree(output_directory, output_directory.with_name(str(step)))
        process = run_in_subprocess(copy_directory, KILLED_AT_STEP.format(step=step, files=NEW_FILES))
        if process.returncode == 0:
            break
        assert process.returncode == -signal.SIGKILL, process.stderr
        visible_files = {name: text for name, text in read_files(copy_directory).items() if not name.startswith(".lsm")}
        assert not {"old", "new"} <= set(visible_files.values())
        with pytest.raises(KeyboardInterrupt), stage_output_directory(copy_directory, [], overwrite=True):
            raise KeyboardInterrupt
        assert (
            read_files(copy_directory) == NEW_FILES | USER_FILES
            or read_files(copy_directory) == visible_files == OLD_FILES | USER_FILES
        )
        assert [path.name for path in copy_directory.glob(".*")] == [MANIFEST]
        recovered_versions.append(read_files(copy_directory)["map.tif"])
    assert process.returncode == 0
    assert set(recovered_versions) == {"old", "new"}


KILLED_WITH_SCRATCH_FILES = """
from landslide_lsm.raster.lazy_raster import DiskRaster
from landslide_lsm.outputs.result_directory import use_scratch_directory
from landslide_lsm.runtime import running_on
with running_on(scratch={scratch_directory!r}):
    process_image = DiskRaster((1, 1), bool)
    with (
        stage_output_directory(output_directory, [], overwrite=True) as staging_directory,
        use_scratch_directory(staging_directory),
    ):
        run_image = DiskRaster((1, 1), bool)
        os.kill(os.getpid(), 9)
"""


@posix_only
def test_next_run_deletes_only_stale_scratch_files(output_directory, tmp_path):
    scratch_directory = tmp_path / "scratch"
    write_files(scratch_directory, USER_FILES)
    with (
        running_on(scratch=scratch_directory),
        stage_output_directory(tmp_path / "concurrent", []) as staging_directory,
        use_scratch_directory(staging_directory),
    ):
        concurrent_image = DiskRaster((1, 1), bool)
        run_in_subprocess(output_directory, KILLED_WITH_SCRATCH_FILES.format(scratch_directory=str(scratch_directory)))
        assert len(list(scratch_directory.rglob("*.cells"))) == 3
        with (
            running_on(scratch=scratch_directory),
            stage_output_directory(tmp_path / "next", []) as staging_directory,
            use_scratch_directory(staging_directory),
        ):
            assert list(scratch_directory.rglob("*.cells")) == [concurrent_image.path]
    assert read_files(scratch_directory) == USER_FILES


WRITE_WITH_FILE_SIZE_LIMIT = """
import resource, geopandas, numpy, rasterio
noise = numpy.random.default_rng(0).random((1, 400, 400))
def write_noise_raster(path, driver):
    with rasterio.open(path, "w", driver, 400, 400, 1, dtype="float64", compress="deflate") as file:
        file.write(noise)
writers = [
    lambda path: path.write_bytes(noise.tobytes()),
    lambda path: write_noise_raster(path, "GTiff"),
    lambda path: write_noise_raster(path, "COG"),
    lambda path: geopandas.GeoSeries.from_xy(*noise.reshape(20, -1)[:2], crs=4326).to_file(path, driver="GPKG"),
]
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
for write in writers:
    try:
        with stage_output_directory(output_directory, [], overwrite=True) as staging_directory:
            write(staging_directory / "map.tif")
    except InputError as error:
        print(error.cause)
"""


@posix_only
def test_full_disk_preserves_the_previous_result(output_directory):
    process = run_in_subprocess(output_directory, WRITE_WITH_FILE_SIZE_LIMIT)
    assert process.stdout.count("the disk seems to be full") == 4, process.stderr
    assert read_files(output_directory) == OLD_FILES | USER_FILES
