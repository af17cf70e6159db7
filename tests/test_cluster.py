"""Runs on local Dask clusters, including worker and scheduler failures."""

import json
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
from distributed import Client
from studies import write_study

from landslide_lsm import InputError, map_study, running_on
from landslide_lsm.factors.stack import TileReader
from landslide_lsm.inference.prediction import predict_raster
from landslide_lsm.models.baselines import LOGISTIC
from landslide_lsm.models.recipe import fit_recipe
from landslide_lsm.raster.lazy_raster import DiskRaster
from landslide_lsm.sampling.sample_set import load_sample_set


@pytest.fixture
def cluster(tmp_path):
    """A scheduler on the loopback address, with a function that adds workers."""
    scheduler_file = tmp_path / "scheduler.json"
    with ExitStack() as exit_stack:

        def start_process(program, *arguments):
            command = [sys.executable, "-m", f"distributed.cli.dask_{program}", "--host", "127.0.0.1", "--no-dashboard"]
            command += ["--dashboard-address", "127.0.0.1:0", "--scheduler-file", scheduler_file, *arguments]
            process = exit_stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            exit_stack.callback(process.kill)
            return process

        def add_workers(count):
            workers = [start_process("worker", "--no-nanny", "--nthreads", "1") for _ in range(count)]
            client.wait_for_workers(count, timeout=120)
            return workers

        scheduler = start_process("scheduler", "--port", "0")
        client = exit_stack.enter_context(Client(scheduler_file=scheduler_file, timeout=60, set_as_default=False))
        address = json.loads(scheduler_file.read_text())["address"]
        yield SimpleNamespace(address=address, client=client, scheduler=scheduler, add_workers=add_workers)


def create_kill_callback(process):
    def kill_at_midpoint(stage, completed, total):
        if stage == "Mapping" and completed == total // 2:
            process.kill()

    return kill_at_midpoint


def test_worker_failure_does_not_change_the_maps(tmp_path, cluster):
    study = write_study(tmp_path)
    local_result = map_study(study, tmp_path / "a", report=False)
    killed_worker, _ = cluster.add_workers(2)
    with running_on(scheduler=cluster.address, tile_cells=9, progress=create_kill_callback(killed_worker)):
        remote_result = map_study(study, tmp_path / "b", report=False)
    assert len(cluster.client.nthreads()) == 1
    assert sum(cluster.client.run(lambda dask_worker: dask_worker.state.executed_count).values()) >= 56
    for name, image in local_result.images.items():
        np.testing.assert_array_equal(remote_result.images[name], image, err_msg=name)


def test_workers_read_windows_locally_when_files_are_accessible(tmp_path, cluster, monkeypatch):
    sample_set = load_sample_set(write_study(tmp_path))
    model = fit_recipe(LOGISTIC, sample_set)
    local_result = predict_raster(model, sample_set.stack)
    cluster.add_workers(1)
    client_windows = []
    original_call = TileReader.__call__
    monkeypatch.setattr(
        TileReader, "__call__", lambda self, window: client_windows.append(window) or original_call(self, window)
    )

    def break_file_access():
        DiskRaster.read = lambda self, window: self.path.with_name("on another machine").open()

    with running_on(scheduler=cluster.address, tile_cells=20):
        np.testing.assert_array_equal(predict_raster(model, sample_set.stack), local_result)
        assert not client_windows
        cluster.client.run(break_file_access)
        np.testing.assert_array_equal(predict_raster(model, sample_set.stack), local_result)
        assert len(client_windows) == 12


@pytest.mark.parametrize(
    ("killed_role", "message"), [("worker", "has had no worker"), ("scheduler", "scheduler has gone")]
)
def test_cluster_failure_aborts_the_run_and_preserves_the_previous_result(
    tmp_path, cluster, monkeypatch, killed_role, message
):
    monkeypatch.setattr("landslide_lsm.inference.prediction.WORKER_TIMEOUT_S", 2)
    monkeypatch.setattr("landslide_lsm.inference.prediction.CONNECT_TIMEOUT_S", 4)
    study = write_study(tmp_path)
    output_directory = map_study(study, tmp_path / "out", "logistic", quick=True).folder
    earlier_files = {path: path.is_file() and path.read_bytes() for path in output_directory.rglob("*")}
    (worker,) = cluster.add_workers(1)
    progress = create_kill_callback(worker if killed_role == "worker" else cluster.scheduler)
    with (
        running_on(scheduler=cluster.address, tile_cells=6, progress=progress),
        pytest.raises(InputError, match=message),
    ):
        map_study(study, output_directory, "logistic", quick=True, seed=1)
    assert {path: path.is_file() and path.read_bytes() for path in output_directory.rglob("*")} == earlier_files


def test_unusable_cluster_is_rejected_before_layers_are_read(tmp_path, cluster, monkeypatch):
    monkeypatch.setattr("landslide_lsm.inference.prediction.WORKER_TIMEOUT_S", 1)
    study = write_study(tmp_path)
    (tmp_path / "dem.tif").write_text("no raster")
    for address, message in {
        cluster.address: "has had no worker",
        "nonsense://127.0.0.1:1": "no Dask scheduler",
    }.items():
        with running_on(scheduler=address), pytest.raises(InputError, match=message):
            map_study(study, tmp_path / "out", quick=True)
    assert not (tmp_path / "out").exists()
