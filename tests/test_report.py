"""The content and print layout of report.html and map.html, and their agreement with the output files."""

import json
import re
from base64 import b64decode
from html import unescape
from unittest.mock import Mock
from xml.etree import ElementTree

import docx
import nbformat
import numpy as np
import pandas as pd
import pytest
import rasterio
from lxml import html
from matplotlib import rc_context
from pyproj import Geod
from studies import ROCK, write_study

from landslide_lsm.config.study import read_study
from landslide_lsm.datasets.simulated import write_example
from landslide_lsm.pipeline.map import map_study
from landslide_lsm.pipeline.predict import predict
from landslide_lsm.pipeline.zones import rezone
from landslide_lsm.plotting.charts import MATPLOTLIB_STYLE
from landslide_lsm.reporting import blocks as passages
from landslide_lsm.reporting.map_sheet import draw_map_sheet
from landslide_lsm.reporting.paper_reports import get_report_notebook_path
from landslide_lsm.reporting.report_data import HIGH_ZONES_COLUMN, ReportData, build_exposure_summary

NAME = "=<b>雨 $x^$ _a_"


def extract_text(page):
    return unescape(re.sub(r"<[^>]*>", " ", page[page.index("<main>") :]))


def extract_chart_labels(page):
    charts = [ElementTree.fromstring(b64decode(code)) for code in re.findall(r'svg\+xml;base64,([^"]*)', page)]
    return [text.text for chart in charts for text in chart.iterfind(".//{*}text")]


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """The simulated example, with markup in its title and in a factor, exposure layer and location name."""
    study = write_example(tmp_path_factory.mktemp("{study} 汉中"), 100, 120)
    text = re.sub(r"(?m)^title = .*", f"title = '{NAME}'", study.read_text(encoding="utf-8"))
    study.write_text(re.sub(r"(?m)^(lithology|buildings) =", f"'{NAME}' =", text), encoding="utf-8")
    with rasterio.open(read_study(study).dem.path) as dem:
        location = "{}:{},{}".format(NAME, *dem.xy(50, 60))
    return map_study(study, study.parent / "map", "logistic", at=[location])


@pytest.fixture
def page(result):
    return (result.folder / "report.html").read_text(encoding="utf-8")


def test_names_are_escaped(page):
    assert "<b>" not in page
    assert f"Why {NAME} scores" in extract_text(page)
    assert re.search(r"<td[^>]*>=&lt;b&gt;雨 \$x\^\$ _a_</td>", page)  # without the apostrophe that it has in the CSV
    assert NAME in extract_chart_labels(page)


def test_report_is_self_contained_and_has_no_local_path(page, result):
    assert "<script" not in page
    assert str(result.folder.parent) not in page
    assert all(address.startswith("data:") for address in re.findall(r'src(?:set)?="([^"]*)', page))
    links = re.findall(r'href="([^"]*)', page)
    assert "map.html" in links
    assert all((result.folder / name).exists() for name in links)


def test_reported_values_match_output_files(page, result):
    zones, text = pd.read_csv(result.folder / "zones.csv"), extract_text(page)
    assert f"Right {100 * result.metrics['steep']['auc']:.0f} times in 100" in text
    assert 'class="warning"' not in page
    assert f"cover {zones.area_share[3:].sum():.0%} of the ground" in text
    assert f"caught {zones.held_out_landslides[3:].sum() / zones.held_out_landslides.sum():.0%} of" in text
    np.testing.assert_array_equal(ReportData(result.folder).zone_image, result.zones)


def test_summary_prints_on_one_page(browser, result):
    browser_page = browser.new_page()
    browser_page.goto((result.folder / "report.html").as_uri())
    browser_page.add_style_tag(content=".new-page, .new-page ~ * { display: none !important }")
    assert "What the map does not say" in browser_page.inner_text("main")
    assert len(re.findall(rb"/Type /Page\b", browser_page.pdf(prefer_css_page_size=True))) == 1


def test_first_screen_describes_zones_and_reliability(browser, result):
    browser_page = browser.new_page(viewport={"width": 1280, "height": 800})
    browser_page.goto((result.folder / "report.html").as_uri())
    sentences = [*browser_page.get_by_text("times the average.").all(), browser_page.get_by_text("times in 100").first]
    assert len(sentences) == 6
    assert all(element.bounding_box()["y"] < 750 for element in sentences)


def test_mobile_layout_fits_tables_and_figures(browser, result):
    browser_page = browser.new_page(viewport={"width": 390, "height": 800})
    browser_page.goto((result.folder / "report.html").as_uri())
    assert browser_page.eval_on_selector_all(
        "html, figure", "all => all.every(each => each.scrollWidth <= each.clientWidth)"
    )
    dots_per_inch = "(image.currentSrc.includes('svg+xml') ? 96 : 170)"
    scale = f"image => image.width / 96 / (image.naturalWidth / {dots_per_inch})"
    assert min(browser_page.eval_on_selector_all("img", f"all => all.map({scale})")) > 0.85


def test_exposure_table_is_consistent(result):
    table = build_exposure_summary(ReportData(result.folder))
    amounts = table[["very high", "high", "moderate", "low", "very low"]].replace(",", "", regex=True).astype(float)
    large = amounts.sum(axis=1) > 100
    np.testing.assert_allclose(
        (amounts.iloc[:, :2].sum(axis=1) / amounts.sum(axis=1))[large], table[HIGH_ZONES_COLUMN][large], atol=0.01
    )


def test_word_document_matches_html_content(page, result):
    document, tree = (
        docx.Document(result.folder / "report.docx"),
        html.fromstring(page, parser=html.HTMLParser(huge_tree=True)),
    )
    paragraph_texts = [paragraph.text for paragraph in document.paragraphs]
    assert all(" ".join(element.text_content().split()) in paragraph_texts for element in tree.iter("h1", "h2", "li"))
    cells = [cell.text.removeprefix("■ ") for table in document.tables for row in table.rows for cell in row.cells]
    assert cells == [element.text_content() for element in tree.iter("th", "td")]
    assert len(document.inline_shapes) == page.count("<img")
    assert NAME in paragraph_texts


def test_map_sheet_is_a3_at_its_stated_scale(result):
    with rc_context(MATPLOTLIB_STYLE):
        figure = draw_map_sheet(ReportData(result.folder))
    texts = " ".join(text.get_text() for text in figure.texts).replace("\n", " ")
    scale = int(re.search(r"Scale 1:([\d,]+)", texts)[1].replace(",", ""))
    (axes,), ellipsoid = figure.axes, Geod(ellps="WGS84")
    axes.apply_aspect()
    x, y = result.grid.get_cell_centers(np.array([1210, 10_910]))
    on_paper_m = np.hypot(*np.diff(axes.transData.transform(np.transpose([x, y])), axis=0)[0]) / figure.dpi * 0.0254
    assert on_paper_m * scale == pytest.approx(ellipsoid.line_length(x, y), rel=0.002)
    assert "flatters" in texts
    assert "unassessed" in " ".join(text.get_text() for text in figure.legends[0].texts)
    size_pt = re.search(rb"/MediaBox \[ 0 0 ([\d.]+) ([\d.]+)", (result.folder / "map.pdf").read_bytes()).groups()
    assert sorted(round(float(length_pt) / 72 * 25.4) for length_pt in size_pt) == [297, 420]


def test_result_html_repr_with_and_without_landslides(result, tmp_path):
    assert f"{result.metrics['auc']:.3f}" in result._repr_html_()
    assert "<b>" not in result._repr_html_()
    study = read_study(result.folder.parent).drop_inventory()
    prediction_html = predict(result.folder / "model", study, tmp_path, quick=True)._repr_html_()
    assert "not been validated" in prediction_html
    assert "<img" in prediction_html
    assert "landslides</th>" not in prediction_html


def test_chance_level_warning_is_first_and_survives_rezoning(tmp_path, request):
    """No DEM, 20 landslides, and one factor of two classes that has nothing to do with them."""
    rng, transform = np.random.default_rng(0), rasterio.Affine(30, 0, 400_000, 0, -30, 3_800_000)
    rock, landslides = rng.integers(1, 3, (60, 200), np.uint8), np.zeros((60, 200), np.uint8)
    for kind in 1, 2:
        landslides.flat[rng.choice(np.flatnonzero(rock == kind), 10, replace=False)] = 1
    for name, image in {"rock": rock, "slides": landslides}.items():
        with rasterio.open(
            tmp_path / f"{name}.tif", "w", "GTiff", 200, 60, 1, "EPSG:32643", transform, "uint8"
        ) as file:
            file.write(image, 1)
    (tmp_path / "study.toml").write_text('inventory = "slides.tif"\n[factors]\nrock = "rock.tif"')
    directory = map_study(tmp_path, tmp_path / "map", "logistic", trust_maps=False).folder
    request.getfixturevalue("text_only_pages")
    rezone(directory, "0.01,0.02,0.03,0.04")

    page, (warning, sample_size_warning) = (
        (directory / "report.html").read_text("utf-8"),
        json.loads((directory / "metrics.json").read_bytes())["warnings"],
    )
    assert "chance" in warning
    assert page.index(warning) < page.index("<img")
    assert "only 20 landslides" in sample_size_warning
    assert page.index(sample_size_warning) < page.index("<img")
    assert warning in (directory / "map.html").read_text("utf-8")
    assert "cover 100% of the ground" in extract_text(page)
    assert "--trust-maps" in extract_text(page)
    assert not re.search(r"\b(nan|None|inf)\b", extract_text(page))


@pytest.mark.usefixtures("text_only_pages")
def test_report_notebook_without_parameters_reports_on_the_simulated_example(monkeypatch):
    display = Mock()
    monkeypatch.setattr(passages, "display", display)
    cells = nbformat.read(get_report_notebook_path("study"), 4).cells
    exec("\n".join(cell.source for cell in cells if cell.cell_type == "code"), {})
    text = " ".join(call.args[0]["text/markdown"] for call in display.call_args_list)
    assert "simulated" in text.lower()
    assert "Where to be careful" in text


def test_two_cell_class_has_a_response(tmp_path):
    rock = ROCK.copy()
    rock[30, 30:32] = 4
    study = write_study(tmp_path, factors={"rock": rock}, dem=None)
    (response,) = map_study(study, tmp_path / "map", "logistic", trust_maps=False, report=False).metrics["responses"]
    assert response["values"] == ["1", "2", "3", "4"]
    assert np.argmax(response["scores"]) == 1
