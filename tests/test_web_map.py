"""map.html in a browser: rendering, click popups, and the absence of network requests."""

import json
import re
from io import BytesIO

import numpy as np
import pandas as pd
import pytest
import shapely
from affine import Affine
from PIL import Image
from playwright.sync_api import expect
from pyproj import CRS

from landslide_lsm.outputs.preview import LandmarkLayer, simplify_landmarks, write_landmarks
from landslide_lsm.raster.grid import Grid
from landslide_lsm.reporting.report_data import ReportData
from landslide_lsm.reporting.web_map import render_web_map
from landslide_lsm.zoning.palette import UNASSESSED_COLOR, ZONE_COLORS, ZONE_NAMES

TITLE = '</script></title><img src=x onerror="document.title=1"> 汉中 {{ 7 * 7 }}'
GRID = Grid(CRS(4326), Affine(0.002, 0, 10, 0, -0.001, 60.02), (40, 40))  # square in metres
NORTH_WEST, NORTH_EAST, SOUTH_WEST, SOUTH_EAST = (10, 10), (30, 10), (10, 30), (30, 30)


def build_quadrants(*values):
    return np.kron(np.reshape(values, (2, 2)), np.ones((20, 20))).astype(np.float32)


def render_synthetic_page(directory, grid, images, landmarks):
    """Render the page of a synthetic result."""
    run = {"title": TITLE, "credit": TITLE, "seed": 0, "study": {"path": "study.toml"}, "model": "any", "folder": ""}
    run |= {"notes": [], "factors": [], "versions": {}, "settings": {}, "inputs": {}}
    run["grid"] = {"crs": grid.crs.name, "cell_m": 111, "shape": grid.shape}
    (directory / "run.json").write_text(json.dumps(run))
    pd.DataFrame({"name": ZONE_NAMES, "score_from": np.arange(5) / 5}).to_csv(directory / "zones.csv")
    metadata = {
        "crs": grid.crs.to_wkt(),
        "transform": grid.transform[:6],
        "cell_m": 111,
        "images": list(images),
        "factors": [],
    }
    np.savez(
        directory / "preview.npz", facts=json.dumps(metadata), images=list(images.values()), factors=[], landslides=[]
    )
    write_landmarks(directory / "landmarks.json", simplify_landmarks(landmarks, grid), grid)
    return render_web_map(ReportData(directory))


@pytest.fixture
def page(browser, tmp_path):
    """A map of four quadrants. The test fails if the page makes a request or raises an error."""
    images = {
        "susceptibility": build_quadrants(0.04, 0.5, 1.0, np.nan),
        "reach": build_quadrants(0.04, 0.7, 0.9, np.nan),
        "applicability": build_quadrants(1, 1, 0, np.nan),
        "elevation": np.indices(GRID.shape)[1] * np.float32(-60),  # faces east, away from the light
    }
    landmarks = [
        LandmarkLayer("villages", "exposure", shapely.points([[10.07, 60.017], [10.005, 60.017]]), ["Bălă", TITLE]),
        LandmarkLayer("landslides", "landslides", np.array([shapely.box(10.03, 60.002, 10.038, 60.006)]), ["2005"]),
    ]
    file = tmp_path / "map.html"
    file.write_text(render_synthetic_page(tmp_path, GRID, images, landmarks), encoding="utf-8")
    page, requests, errors = browser.new_page(viewport={"width": 900, "height": 600}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))  # a blocked request
    page.goto(file.as_uri())
    page.wait_for_selector("body[data-ready]")
    yield page
    page.close()
    assert [url for url in requests if not url.startswith(("data:", "blob:"))] == [file.as_uri()]
    assert errors == []


def get_screen_position(page, position):
    """Return the screen pixel of a (column, row) position."""
    box = page.locator("#map img").first.bounding_box()
    return round(box["x"] + position[0] / 40 * box["width"]), round(box["y"] + position[1] / 40 * box["height"])


def get_screen_colors(page, *positions):
    screenshot = Image.open(BytesIO(page.screenshot())).convert("RGB")
    return ["#" + bytes(screenshot.getpixel(get_screen_position(page, position))).hex() for position in positions]


def list_image_colors(png):
    return {"#" + bytes(colour).hex() for _, colour in Image.open(png).convert("RGB").getcolors(1 << 24)}


def test_layer_controls_change_the_rendering(page):
    assert page.locator("h1").inner_text() == TITLE
    assert page.title().startswith(TITLE)
    assert get_screen_colors(page, NORTH_WEST)[0] < ZONE_COLORS[0]  # in shadow
    page.get_by_label("Hillshade").uncheck()
    assert UNASSESSED_COLOR in list_image_colors(BytesIO(page.locator("#map").screenshot()))
    page.get_by_label("Unassessed ground").uncheck()
    colors = get_screen_colors(page, NORTH_WEST, NORTH_EAST, SOUTH_WEST, SOUTH_EAST)
    assert colors == [ZONE_COLORS[0], *ZONE_COLORS[3:], "#ffffff"]
    page.get_by_label("Map", exact=True).select_option("Susceptibility")
    assert get_screen_colors(page, NORTH_EAST) == [ZONE_COLORS[2]]


def test_click_shows_every_layer_and_search_finds_locations(page):
    popup = page.locator(".leaflet-popup-content")
    page.get_by_label("landslides").check()
    expect(page.locator("#key")).to_contain_text("flatters")
    for position, expected_texts in [
        (SOUTH_EAST, ["Not mapped"]),
        (SOUTH_WEST, ["very high", "Unassessed"]),
        (NORTH_EAST, ["Zone: high", "Susceptibility: 0.50", "Reach: 0.70"]),
        ((17, 16), ["landslide, of 2005", "very low"]),
    ]:
        page.mouse.click(*get_screen_position(page, position))
        page.mouse.move(0, 0)
        assert all(text in popup.inner_text() for text in expected_texts)
        page.evaluate("() => { map.closePopup().stop().fitBounds(bounds, {animate: false}) }")
    for query, expected_text in {
        "10.06, 60.01": "10.0600, 60.0100",
        "bala": "Bălă",
        "60.01, 10.06": "longitude first",
    }.items():
        page.get_by_label("Find a place").fill(query)
        page.keyboard.press("Enter")
        expect(page.locator("#answer" if "first" in expected_text else ".leaflet-popup-content")).to_contain_text(
            expected_text
        )


def test_scale_is_correct_after_zoom_and_rotation(page):
    page.get_by_label("Zoom in").click()
    for width, height in (780, 390), (390, 780):
        page.set_viewport_size({"width": width, "height": height})
        page.wait_for_timeout(300)
        image, bar = page.locator("#map img").first.bounding_box(), page.locator(".leaflet-control-scale-line")
        assert image["width"] / image["height"] == pytest.approx(55_800 * 2 / 111_412, rel=0.01)
        length, unit = bar.inner_text().split()
        assert float(length) * (1000 if unit == "km" else 1) / bar.bounding_box()["width"] == pytest.approx(
            4464 / image["width"], rel=0.03
        )
    layer_selector, frame, legend = (page.locator(name).bounding_box() for name in ("select", "#map", "#key"))
    assert layer_selector["y"] + layer_selector["height"] <= frame["y"]
    assert frame["height"] > 400
    assert frame["width"] == 390
    assert legend["y"] + legend["height"] < 780


def test_print_and_exported_image_include_the_legend(page):
    with page.expect_download() as download:
        page.get_by_text("Save a picture").click()
    assert list_image_colors(download.value.path()) >= {
        *ZONE_COLORS,
        UNASSESSED_COLOR,
    }  # two of them are not on the map
    page.emulate_media(media="print")
    assert list_image_colors(BytesIO(page.locator("#key").screenshot())) >= set(ZONE_COLORS)
    assert len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) == 1


def test_worst_case_page_is_under_10_mb(tmp_path):
    rng = np.random.default_rng(0)
    grid = Grid(CRS(32643), Affine(333, 0, 300_000, 0, -333, 3_800_000), (1000, 1400))
    noise = rng.random((5, *grid.shape), np.float32)
    images = {"susceptibility": noise[0], "reach": noise[1], "uncertainty": noise[2] ** 3}
    images |= {"applicability": noise[3].round(), "elevation": 900 * noise[4]}
    roads = shapely.linestrings(np.stack(grid.get_cell_centers(rng.integers(0, 1_400_000, (4000, 50))), axis=-1))
    page = render_synthetic_page(tmp_path, grid, images, [LandmarkLayer("roads", "exposure", roads, ["a road"] * 4000)])
    assert len(page.encode()) < 10e6
    assert "one cell in every 3 × 3" in page
    assert " of 4,000)" in page
