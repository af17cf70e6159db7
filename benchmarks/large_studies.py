"""Large benchmark studies, built from Kaghan in a scratch directory. All added data is simulated."""

import subprocess
import sys
from functools import cache
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import geopandas as gpd
import numpy as np
import pandas as pd
import rasterio
import shapely
from affine import Affine

SHARED = Path(__file__).resolve().parents[2] / "shared"
KAGHAN = SHARED / "data" / "kaghan" / "study.toml"
temporary_directory = TemporaryDirectory()
SCRATCH = Path(temporary_directory.name)
PROVINCE = 7664, 10_360
TEN_MILLION = 3163, 3163


@cache
def build_enlarged_study(rows: int, columns: int) -> Path:
    """Kaghan mirrored onto a larger grid, of which 54% is mapped."""
    directory = SCRATCH / f"{rows}x{columns}"
    size = ["--rows", str(rows), "--cols", str(columns)]
    subprocess.run([sys.executable, SHARED / "tools" / "enlarge.py", KAGHAN, "--out", directory, *size], check=True)
    return directory / "study.toml"


def build_mosaic_study(rows: int, columns: int) -> Path:
    """Provinces side by side, as virtual rasters that take no disk. Each landslide goes to one of the copies."""
    province = build_enlarged_study(*PROVINCE)
    directory = province.parent
    name = f"{rows}x{columns}"
    corners = np.array(list(product(range(0, columns, PROVINCE[1]), range(0, rows, PROVINCE[0]))))
    with rasterio.open(directory / "dem.tif") as dem:
        crs, transform = dem.crs, dem.transform
    size = f'xSize="{PROVINCE[1]}" ySize="{PROVINCE[0]}"'
    for layer in "dem", "geology", "landcover":
        sources = "".join(
            f'<SimpleSource><SourceFilename relativeToVRT="1">{layer}.tif</SourceFilename><SourceBand>1</SourceBand>'
            f'<SrcRect xOff="0" yOff="0" {size}/><DstRect xOff="{left}" yOff="{top}" {size}/></SimpleSource>'
            for left, top in corners
        )
        (directory / f"{layer}_{name}.vrt").write_text(
            f'<VRTDataset rasterXSize="{columns}" rasterYSize="{rows}"><SRS>{crs.to_string()}</SRS>'
            f"<GeoTransform>{str(transform.to_gdal())[1:-1]}</GeoTransform>"
            f'<VRTRasterBand dataType="Float32" band="1"><NoDataValue>nan</NoDataValue>{sources}</VRTRasterBand>'
            "</VRTDataset>"
        )

    shifts = corners * [transform.a, transform.e]
    faults = gpd.read_file(directory / "faults.gpkg")
    pd.concat(faults.translate(*shift) for shift in shifts).to_file(directory / f"faults_{name}.gpkg", index=False)
    landslides = gpd.read_file(directory / "landslides.gpkg").get_coordinates().to_numpy()
    coordinates = landslides + np.random.default_rng(1).choice(shifts, len(landslides))
    gpd.GeoSeries(shapely.points(coordinates), crs=crs).to_file(directory / f"landslides_{name}.gpkg")
    study = directory / f"{name}.toml"
    study.write_text(province.read_text().replace(".tif", f"_{name}.vrt").replace(".gpkg", f"_{name}.gpkg"))
    return study


def build_forty_factor_study() -> Path:
    """Ten million cells, with 40 layers of smooth simulated numbers."""
    study = build_enlarged_study(*TEN_MILLION)
    with rasterio.open(study.with_name("dem.tif")) as dem:
        profile = dem.profile
    rows, columns = np.ogrid[: TEN_MILLION[0], : TEN_MILLION[1]]
    lines = [study.read_text()]
    for number in range(40):
        with rasterio.open(study.with_name(f"wave_{number}.tif"), "w", **profile) as file:
            file.write(np.float32(np.sin(rows / (20 + number))) + np.float32(np.cos(columns / (70 - number))), 1)
        lines.append(f'wave_{number} = "wave_{number}.tif"')
    study.with_name("forty.toml").write_text("\n".join(lines))
    return study.with_name("forty.toml")


def build_large_outline_study() -> Path:
    """The province's DEM shrunk to cells of 1 m, with 1,000 simulated outlines of 140,000 cells each, which overlap."""
    directory = build_enlarged_study(*PROVINCE).parent
    with rasterio.open(directory / "dem.tif") as dem:
        transform = Affine(1, 0, dem.transform.c, 0, -1, dem.transform.f)
        profile = dem.profile | {"transform": transform}
        with rasterio.open(directory / "fine.tif", "w", **profile) as file:
            file.write(dem.read(1) / np.float32(dem.transform.a), 1)
    centers = transform @ tuple(np.random.default_rng(0).uniform([3500, 2500], [6900, 5100], (1000, 2)).T)
    gpd.GeoSeries(shapely.buffer(shapely.points(*centers), 211), crs=profile["crs"]).to_file(
        directory / "outlines.gpkg"
    )
    (directory / "outlines.toml").write_text('dem = "fine.tif"\ninventory = "outlines.gpkg"')
    return directory / "outlines.toml"


def build_crowded_studies() -> dict[str, Path]:
    """Ten million cells with 100,000 simulated landslides, and with 200,000 simulated roads."""
    study = build_enlarged_study(*TEN_MILLION)
    rng = np.random.default_rng(0)
    landslides = gpd.read_file(study.with_name("landslides.gpkg"))
    landslide_coordinates = landslides.sample(100_000, replace=True, random_state=0).get_coordinates().to_numpy()
    landslide_coordinates = landslide_coordinates + rng.normal(0, 300, landslide_coordinates.shape)
    gpd.GeoSeries(shapely.points(landslide_coordinates), crs=landslides.crs).to_file(study.with_name("many.gpkg"))
    corners = landslides.total_bounds.reshape(2, 2)
    roads = rng.uniform(*corners, (200_000, 1, 2)) + rng.normal(0, 40, (200_000, 10, 2)).cumsum(axis=1)
    gpd.GeoSeries(shapely.linestrings(roads), crs=landslides.crs).to_file(study.with_name("roads.gpkg"))
    study.with_name("many.toml").write_text(study.read_text().replace("landslides.gpkg", "many.gpkg"))
    study.with_name("roads.toml").write_text(study.read_text() + 'roads = { path = "roads.gpkg", kind = "distance" }\n')
    return {"100,000 landslides": study.with_name("many.toml"), "200,000 roads": study.with_name("roads.toml")}
