"""Every relative link in the notebooks and the Markdown pages leads to a file, and to a heading if it names one."""

import json
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import mistune
import pytest

ROOT = Path(__file__).parents[1]
PATTERNS = "*.md", "docs/*.md", "reports/*/*.md", "nbs/**/*.ipynb"
PAGES = sorted(page for pattern in PATTERNS for page in ROOT.glob(pattern) if ".ipynb_checkpoints" not in page.parts)
render_markdown = mistune.create_markdown(escape=False, plugins=["table", "math"])


def render_html(page):
    text = page.read_text("utf-8")
    if page.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    return render_markdown(text)


def list_anchors(page):
    """Return anchors as a git host generates them: lower case, hyphens for spaces, no other punctuation."""
    headings = re.findall(r"<h\d>(.*?)</h\d>", render_html(page))
    return {re.sub(r"<.*?>|&\w+;|[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def find_broken_links(page):
    broken = []
    for link in re.findall(r'<(?:a|img) [^>]*?(?:href|src)="(.*?)"', render_html(page)):
        url = urlsplit(unquote(link))
        target = page.parent / url.path if url.path else page
        if not url.scheme and (not target.exists() or url.fragment and url.fragment not in list_anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    assert find_broken_links(page) == []


def test_missing_file_anchor_and_image_are_detected(tmp_path):
    page = tmp_path / "page.md"
    page.write_text('# A `b`, c\n[1](page.md#a-b-c) [2](#d) [3](gone.md) `[4](code)` <img src="gone.png">')
    assert find_broken_links(page) == ["#d", "gone.md", "gone.png"]
