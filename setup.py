"""Build the package from the metadata in settings.ini."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser()
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]

setup(
    name=settings["lib_name"],
    version=settings["version"],
    description=settings["description"],
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=f">={settings['min_python']}",
    # The report notebooks ship from nbs/, so that there is one copy of each.
    packages=[*find_packages(include=["landslide_lsm*"]), "landslide_lsm.reports"],
    package_dir={"landslide_lsm.reports": "nbs/reports"},
    package_data={"landslide_lsm.reports": ["*.ipynb", "*.css", "*.html"]},
    install_requires=settings["requirements"].split(),
    extras_require={extra: settings[f"{extra}_requirements"].split() for extra in ("cluster", "dev", "bench", "lab")},
    entry_points={"console_scripts": settings["console_scripts"].split()},
)
