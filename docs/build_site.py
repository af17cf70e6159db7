"""Build the site in build/site: make docs

The pages are copied to a scratch directory and rendered by Quarto, with the notebooks' stored outputs.
"""

import inspect
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
import yaml
from typer.main import get_command

import landslide_lsm
from landslide_lsm.cli.app import app

ROOT = Path(__file__).resolve().parents[1]
SITE = ROOT / "build" / "site"
# The order of the library's packages. Unlisted packages come last.
PACKAGE_ORDER = re.findall(r"(?m)^\| `(\w+)/` \|", (Path(__file__).parents[1] / "CONTRIBUTING.md").read_text("utf-8"))
QUARTO_MISSING_MESSAGE = """Quarto is not on PATH. Get it from https://quarto.org, or from conda-forge:

    micromamba create -y -p ~/quarto -c conda-forge quarto
    micromamba run -p ~/quarto make docs"""
HTML = {
    # Markdown as a git host reads it, since the same pages are read there.
    "from": "markdown+gfm_auto_identifiers+lists_without_preceding_blankline-implicit_figures-smart-citations",
    "html-math-method": "mathml",  # so that equations need no download
    "css": "docs/site.css",
    "toc": True,
    "grid": {"body-width": "1000px"},  # for 120 columns of code
}


def find_files(*patterns: str) -> list[str]:
    """Return the files that match `patterns`, in pattern order and without duplicates."""
    paths = (path.relative_to(ROOT).as_posix() for pattern in patterns for path in sorted(ROOT.glob(pattern)))
    return list(dict.fromkeys(path for path in paths if "/." not in path))


@cache
def get_source_notebook(module: str) -> str:
    """The notebook that a module was exported from, as the module's own header names it."""
    source = (ROOT / f"{module.replace('.', '/')}.py").read_text("utf-8")
    return re.findall(r"File to edit: [./]*(nbs/.*\.ipynb)", source)[0]


@cache
def compute_import_depth(notebook: str) -> int:
    """The length of a notebook's longest chain of imports. Sorted by it, each notebook follows those that it uses."""
    cells = nbformat.read(ROOT / notebook, 4).cells
    exported = "\n".join(cell.source for cell in cells if cell.source.startswith("#| export"))
    modules = re.findall(r"^from (landslide_lsm\.[\w.]+) import", exported, re.MULTILINE)
    modules = [module for module in modules if not (ROOT / module.replace(".", "/")).is_dir()]
    return 1 + max((compute_import_depth(get_source_notebook(module)) for module in modules), default=0)


def build_section(title: str, pages: list) -> dict:
    return {"section": title, "contents": pages}


def build_sidebar() -> list[dict]:
    """Every page of the site, in reading order."""
    readme_pages = re.findall(
        r"^\| \[.*?\]\((docs/[\w-]+\.md)\)", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE
    )
    tutorials = find_files("nbs/index.ipynb", "nbs/how_to.ipynb", "nbs/glossary.ipynb")
    manual = [
        *find_files("README.md"),
        *tutorials,
        *find_files(*readme_pages, "docs/*.md", "CONTRIBUTING.md", "CHANGELOG.md"),
    ]
    papers = [
        build_section(directory.name.title(), find_files(f"nbs/papers/{directory.name}/*.ipynb"))
        for directory in sorted(ROOT.glob("nbs/papers/[!._]*/"))
    ]
    directories = [Path(path).name for path in find_files(*(f"nbs/{name}" for name in PACKAGE_ORDER), "nbs/[!._]*/")]
    library = [build_section("Foundations", [page for page in find_files("nbs/*.ipynb") if page not in tutorials])] + [
        build_section(directory.title(), sorted(find_files(f"nbs/{directory}/*.ipynb"), key=compute_import_depth))
        for directory in directories
        if directory != "papers"
    ]
    return [
        build_section("Manual", manual),
        build_section("The papers", [*papers, *find_files("nbs/papers/*.ipynb")]),
        build_section("Reports", find_files("reports/*/README.md")),
        build_section("The library", library),
        build_section("Reference", ["reference/python.md", "reference/commands.md"]),
    ]


def list_pages(contents: list) -> list[str]:
    return [
        page for entry in contents for page in ([entry] if isinstance(entry, str) else list_pages(entry["contents"]))
    ]


def add_title_metadata(markdown: str) -> str:
    """Move the first heading into YAML title metadata, for Quarto's sidebar and search."""
    heading, _, body = markdown.partition("\n")
    return f"---\n{yaml.safe_dump({'title': heading.removeprefix('# ')})}---\n{body}"


def expand_equation_tags(markdown: str) -> str:
    """Replace `\\tag` with literal equation numbers, because the MathML conversion does not support it."""
    return re.sub(r"\\tag\{(.*?)\}", r"\\qquad \\text{(\1)}", markdown)


def prepare_page(page: Path) -> None:
    """Add title metadata to a copied page, and remove nbdev directives, which Quarto would parse as cell options."""
    if page.suffix == ".md":
        page.write_text(add_title_metadata(expand_equation_tags(page.read_text("utf-8"))), "utf-8")
        return
    notebook = nbformat.read(page, 4)
    for cell in notebook.cells:
        cell.source = re.sub(r"^#\|.*\n?", "", cell.source, flags=re.MULTILINE)
        if cell.cell_type == "markdown":
            cell.source = expand_equation_tags(cell.source)
        for data in (output.get("data", {}) for output in cell.get("outputs", [])):
            if "text/html" in data:  # for an output of that type, Quarto would load jQuery from the internet
                data["text/markdown"] = f"```{{=html}}\n{data.pop('text/html')}\n```"
    notebook.cells = [cell for cell in notebook.cells if cell.source.strip()]
    first_markdown_cell = next(cell for cell in notebook.cells if cell.cell_type == "markdown")
    if first_markdown_cell.source.startswith("# "):
        first_markdown_cell.source = add_title_metadata(first_markdown_cell.source)
    nbformat.write(notebook, page)


def convert_docstring(docstring: str) -> str:
    """A numpydoc docstring, with its arguments as a list of definitions and its examples as code."""
    summary, *parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", docstring, flags=re.MULTILINE)
    lines = [summary]
    for heading, text in zip(parts[::2], parts[1::2], strict=True):
        if heading == "Examples":
            text = re.sub(r"^>>> .*(\n.+)*", r"```python\n\g<0>\n```", text, flags=re.MULTILINE)
        elif heading != "Notes":
            text = re.sub(r"^(\S.*)\n(?: {4}|(?=\S))", r"\n`\1`\n:   ", text, flags=re.MULTILINE)
        lines += [f"**{heading}**", text]
    return "\n\n".join(lines)


def build_python_reference() -> str:
    """The package's docstring, and that of each public name."""
    lines = [f"# Python\n\nVersion {landslide_lsm.__version__}. {inspect.getdoc(landslide_lsm)}"]
    for name in landslide_lsm.__all__:
        public_object = getattr(landslide_lsm, name)
        arguments = [
            parameter.replace(annotation=parameter.empty)
            for parameter in inspect.signature(public_object).parameters.values()
        ]
        lines += [f"## `{name}`", f"```python\n{name}{inspect.Signature(arguments)}\n```"]
        lines += [
            convert_docstring(inspect.getdoc(public_object)),
            f"[Source](../{get_source_notebook(public_object.__module__)})",
        ]
    return "\n\n".join(lines)


def build_command_reference() -> str:
    """What `--help` prints for each command."""
    lines = ["# Commands"]
    for name in get_command(app).commands:
        text = subprocess.check_output([Path(sys.executable).with_name("lsm"), name, "--help"], text=True)
        lines += [f"## `lsm {name}`", f"```text\n{text}```"]
    return "\n\n".join(lines)


def build_site(source: Path, contents: list) -> None:
    """Copy the pages and all that they may link to into the empty directory `source`, and render them."""
    for directory in ("benchmarks", "docs", "nbs", "reports"):
        shutil.copytree(ROOT / directory, source / directory, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    for name in find_files("*.md"):
        shutil.copy(ROOT / name, source)
    (source / "reference").mkdir()
    (source / "reference" / "python.md").write_text(build_python_reference(), "utf-8")
    (source / "reference" / "commands.md").write_text(build_command_reference(), "utf-8")
    pages = list_pages(contents)
    for page in pages:
        prepare_page(source / page)
    settings = {
        "project": {"type": "website", "render": pages},
        "website": {
            "title": "landslide-lsm",
            "page-navigation": True,
            "sidebar": {"style": "docked", "search": True, "collapse-level": 1, "contents": contents},
        },
        "execute": {"enabled": False},
        "format": {"html": HTML},
    }
    (source / "_quarto.yml").write_text(yaml.safe_dump(settings), "utf-8")
    subprocess.run(["quarto", "render", source], check=True)
    shutil.rmtree(SITE, ignore_errors=True)
    shutil.copytree(source / "_site", SITE)


if __name__ == "__main__":
    if not shutil.which("quarto"):
        sys.exit(QUARTO_MISSING_MESSAGE)
    with TemporaryDirectory() as scratch_directory:
        build_site(Path(scratch_directory), build_sidebar())
    print(
        "The site is in build/site. Its search needs a server:\n    python3 -m http.server -b 127.0.0.1 -d build/site"
    )
