"""Fixtures that several test files use."""

import gc
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
from matplotlib.figure import Figure
from playwright.sync_api import sync_playwright

from landslide_lsm.reporting import report as pages

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"

gc.set_threshold(200_000)  # as `lsm` does: each full collection scans every object of the imported libraries


@pytest.fixture(scope="session")
def shared():
    """The directory of real study areas, which are third-party data and not part of the repository."""
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the real study areas in ../shared/data")
    return SHARED_DATA


@pytest.fixture(scope="module")
def browser():
    """Headless Chromium, closed after each test module because its event loop conflicts with a Jupyter kernel."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def text_only_pages(monkeypatch):
    """Make runs write `report.html` and `map.html` in a fraction of the usual time, for tests of their text.

    The figures are built but not rendered, so their images are empty, as are `map.pdf` and `report.docx`.
    """
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)
    monkeypatch.setattr(pages, "draw_map_sheet", lambda _: Figure())
    monkeypatch.setattr(pages, "render_word_document", lambda _: Mock())
