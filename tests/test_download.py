"""Downloads from a local HTTP server."""

import sys
import threading
from dataclasses import replace
from functools import partial
from hashlib import sha256
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from commands import run_with_empty_stderr

from landslide_lsm.config.study import read_study
from landslide_lsm.data.inventory import read_inventory
from landslide_lsm.data.layers import load_layers
from landslide_lsm.datasets.download import KAGHAN, PUBLISHED_DATASETS, PublishedDataset, fetch
from landslide_lsm.errors import InputError

FILES = {"dem.tif": b"heights", "slides.csv": b"landslides"}


@pytest.fixture
def serve_directory(monkeypatch):
    """A function that serves a directory on the loopback address and returns its URL."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    servers = []

    def start_server(directory):
        servers.append(HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)))
        threading.Thread(target=servers[-1].serve_forever, args=[0.01]).start()
        return f"http://127.0.0.1:{servers[-1].server_port}/"

    yield start_server
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def server_directory(tmp_path, serve_directory, monkeypatch):
    """The served directory of a published study named "tiny"."""
    server_directory = tmp_path / "site"
    server_directory.mkdir()
    for name, content in FILES.items():
        (server_directory / name).write_bytes(content)
    hashes = {name: sha256(content).hexdigest() for name, content in FILES.items()}
    monkeypatch.setitem(
        PUBLISHED_DATASETS, "tiny", PublishedDataset(serve_directory(server_directory), hashes, "# a study")
    )
    return server_directory


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_second_fetch_downloads_only_missing_files(server_directory, tmp_path):
    output_directory = fetch("tiny", tmp_path / "out").parent
    (server_directory / "dem.tif").unlink()
    (output_directory / "slides.csv").rename(output_directory / "mine.csv")
    fetch("tiny", output_directory)
    assert read_files(output_directory) == FILES | {"study.toml": b"# a study", "mine.csv": b"landslides"}


def test_fetch_command_writes_nothing_to_stderr(server_directory, tmp_path):
    code = f"""
from landslide_lsm.cli.main import main
from landslide_lsm.datasets.download import PUBLISHED_DATASETS, PublishedDataset
PUBLISHED_DATASETS["tiny"] = {PUBLISHED_DATASETS["tiny"]!r}
main()
"""
    run_with_empty_stderr(sys.executable, "-c", code, "fetch", "tiny", "--out", tmp_path / "out")
    assert read_files(tmp_path / "out") == FILES | {"study.toml": b"# a study"}


def test_missing_file_leaves_no_output(server_directory, tmp_path):
    (server_directory / "slides.csv").unlink()
    with pytest.raises(InputError, match="slides.csv: the download failed .*404"):
        fetch("tiny", tmp_path / "new" / "out")
    assert not (tmp_path / "new").exists()


def test_checksum_mismatch_leaves_no_output(server_directory, tmp_path):
    (server_directory / "slides.csv").write_bytes(b"landslidez")
    with pytest.raises(InputError, match="slides.csv: .*SHA-256"):
        fetch("tiny", tmp_path)
    assert list(tmp_path.iterdir()) == [server_directory]


@pytest.mark.parametrize("name", ["dem.tif", "study.toml"])
def test_edited_file_is_not_overwritten(server_directory, tmp_path, name):
    output_directory = fetch("tiny", tmp_path / "out").parent
    (output_directory / name).write_bytes(b"edited")
    with pytest.raises(InputError, match=f"{name}: the download would overwrite this file"):
        fetch("tiny", output_directory)
    assert (output_directory / name).read_bytes() == b"edited"


def test_unknown_study_and_invalid_directory_are_rejected(server_directory):
    with pytest.raises(InputError, match="Choose among: kaghan"):
        fetch("kagan", server_directory)
    with pytest.raises(InputError, match="cannot be written"):
        fetch("tiny", server_directory / "dem.tif")


def test_kaghan_download_is_complete_and_readable(shared, serve_directory, monkeypatch, tmp_path):
    monkeypatch.setitem(PUBLISHED_DATASETS, "kaghan", replace(KAGHAN, url=serve_directory(shared / "kaghan")))
    study = read_study(fetch("kaghan", tmp_path))
    layers = load_layers(study)
    inventory = read_inventory(study.inventory, layers)
    assert inventory.read_count == 3820
    assert int(inventory.landslides.year.median()) == 2006
    assert "Salkhala" in layers.factors["geology"].names.values()
