"""Run the three report notebooks at full settings, and keep a readable copy of each in this directory.

python reports/regenerate.py [hanzhong] [moxi] [across-areas]

The papers' reports run on Kaghan, which is downloaded if ../shared lacks it. The third needs the areas in ../shared.
"""

import json
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat

from landslide_lsm.datasets.download import KAGHAN, fetch
from landslide_lsm.reporting.documents import write_markdown_report
from landslide_lsm.reporting.paper_reports import PAPER_REPORT_NAMES, paper_report

REPORTS_DIRECTORY = Path(__file__).resolve().parent
DATA_DIRECTORY = REPORTS_DIRECTORY.parents[1] / "shared" / "data"
AREAS = {  # directory name: (title, data credit)
    "ecuador": ("Southern Andes, Ecuador", "Muenchow, Brenning and Richter (2012), through spDataLarge. CC0."),
    "gerecse": ("Gerecse Hills, Hungary", "Dávid Gerzsenyi, gerzsd/frmod. MIT."),
    "gorkha": ("Gorkha, Nepal", "Roback et al. (USGS), through AIDD-Labs. BSD-3. DEM: SRTM."),
    "iburi": ("Iburi, Japan", "Xu, Dimasaka et al. (2022), SusuXu/VBCI. DEM: ChenyuZhang16. Both MIT."),
    "inje": ("Inje, Korea", "Althuwaynee's LaGriSU tool pack. Apache-2.0."),
    "kaghan": None,  # its published study file has both
    "olivares": ("Olivares, Chile", "Goetz (2025), jngtz/runoutSIM. MIT. DEM: SRTM."),
    "scottsburg": ("Scottsburg, Oregon", "TerrainWorks, TerrainWorksUtils. MIT."),
    "south_tyrol": ("South Tyrol, Italy", "Moreno et al. (2024). CC BY 4.0. DEM: EU-DEM."),
    "swiss_storms": ("Storm areas, Switzerland", "WSL's Hangmurendatenbank, through HAFL-WWI. DEM: SRTM."),
}


def copy_study_with_credit(area: str, work_directory: Path) -> Path:
    """The study file of a copy of an area, with its title and the credit for its data."""
    directory = work_directory / area
    if area == "kaghan" and not (DATA_DIRECTORY / area).is_dir():
        return fetch(area, directory)
    directory.mkdir()
    for file in (DATA_DIRECTORY / area).iterdir():
        shutil.copyfile(file, directory / file.name)
    study = directory / "study.toml"
    text = KAGHAN.study_toml
    if title_and_credit := AREAS[area]:
        text = "title = {}\ncredit = {}\n".format(*map(json.dumps, title_and_credit)) + study.read_text(
            encoding="utf-8"
        )
    study.write_text(text, encoding="utf-8")
    return study


def regenerate_report(name: str, work_directory: Path) -> str:
    """Replace the stored copy of the report `name`, and return a status message."""
    areas = list(AREAS) if name == "across-areas" else ["kaghan"]
    target_directory = REPORTS_DIRECTORY / name.replace("-", "_")
    if name == "across-areas" and (missing := [area for area in areas if not (DATA_DIRECTORY / area).is_dir()]):
        return (
            f"Skipped {target_directory}: {DATA_DIRECTORY} lacks {', '.join(missing)}. "
            "To test the claims on studies of your own, run "
            "`lsm report across-areas A.toml B.toml --out DIR`."
        )
    studies = [copy_study_with_credit(area, work_directory) for area in areas]
    report = paper_report(name, studies, work_directory / "report").parent
    write_markdown_report(nbformat.read(report / "report.ipynb", 4), report, work_directory / "copy")
    shutil.rmtree(target_directory, ignore_errors=True)
    shutil.move(work_directory / "copy", target_directory)
    return f"Wrote {target_directory}"


if __name__ == "__main__":
    for name in sys.argv[1:] or PAPER_REPORT_NAMES:
        with TemporaryDirectory() as work_directory:
            print(regenerate_report(name, Path(work_directory)))
