"""Runout against analytical solutions and measured landslides, and in end-to-end runs."""

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
from affine import Affine
from pyproj import CRS
from scipy.ndimage import map_coordinates
from studies import CRS as UTM
from studies import (
    HILLS,
    TRANSFORM,
    build_points,
    read_raster,
    sample_weighted_cells,
    save_raster,
    simulate_field,
    write_study,
)

from landslide_lsm import InputError, Study, explain, load_model, map_study, predict, read_study, running_on
from landslide_lsm.data.landslide_cells import extract_source_areas
from landslide_lsm.data.layers import load_layers
from landslide_lsm.factors.stack import FactorStack
from landslide_lsm.pipeline.input_validation import read_run_inputs
from landslide_lsm.pipeline.runout import select_runout_parameters
from landslide_lsm.raster.grid import Grid
from landslide_lsm.runout.calibration import ModeledPaths, summarize_tracks
from landslide_lsm.runout.dem_edges import compute_below_edge_mask
from landslide_lsm.runout.particle_tracking import (
    CHANNEL_PARAMETERS,
    HILLSLOPE_PARAMETERS,
    RELEASE_HEIGHT_M,
    ParticleTracer,
    RunoutParameters,
    compute_reach_probability,
)
from landslide_lsm.runout.routing import (
    RoutingTerrain,
    compute_runout_susceptibility,
    compute_source_density,
    route_debris,
)
from landslide_lsm.sampling.sample_set import load_sample_set

CELL_M = 30
GRID = Grid(CRS(UTM), TRANSFORM, (161, 161))
SOUTH, EAST = CELL_M * (np.indices(GRID.shape) - 80.0)  # metres from the grid center
NO_ANGLE_LIMIT = RunoutParameters(1, 300, sharpness=200)


def compute_flux(elevation, parameters, density=None, block_size=64, **options):
    density = np.ones(GRID.shape) if density is None else density
    return route_debris(
        ParticleTracer(np.float32(elevation), GRID, [parameters], **options),
        [parameters],
        density,
        GRID.list_windows(block_size),
    )


def rotate_coordinates(degrees):
    """Return the downslope and cross-slope coordinates of a terrain rotated by `degrees`."""
    angle = np.radians(degrees)
    return SOUTH * np.cos(angle) + EAST * np.sin(angle), EAST * np.cos(angle) - SOUTH * np.sin(angle)


@pytest.mark.parametrize("degrees", [0, 30, 45, 200])
def test_plane_gives_geometric_series_at_any_aspect(degrees):
    parameters = NO_ANGLE_LIMIT._replace(length_m=150)
    flux = compute_flux(-0.6 * rotate_coordinates(degrees)[0], parameters)[50:110, 50:110]
    assert flux.mean() == pytest.approx(1 / (1 - np.exp(-CELL_M / 150)), rel=0.01)
    assert flux.std() < 0.1 * flux.mean()


def test_gentle_plane_stops_particles_at_the_energy_line():
    # H / L = 0.1 + 5 m / L falls below tan 8.5° = 0.149 at 101 m: a cell is its own source, and that of three more.
    flux = compute_flux(-0.1 * SOUTH, RunoutParameters(8.5, 5000, sharpness=200), turn_std_rad=0)
    assert flux[40:120, 40:120].mean() == pytest.approx(np.exp(-CELL_M * np.arange(4) / 5000).sum(), rel=0.02)


@pytest.mark.parametrize("radius_m", [600, 1500])
def test_cone_spreads_particles_isotropically(radius_m):
    # The ring k steps above has (radius - k h) / radius as many cells as the ring that it feeds.
    above_m = CELL_M * np.arange(radius_m // CELL_M)
    expected = ((1 - above_m / radius_m) * np.exp(-above_m / 300)).sum()
    flux = (
        compute_flux(-0.6 * np.hypot(SOUTH, EAST), NO_ANGLE_LIMIT, np.full(GRID.shape, 100.0)) / 100
    )  # ten particles per cell
    ring = abs(np.hypot(SOUTH, EAST) - radius_m) < 100
    assert flux[ring].mean() == pytest.approx(expected, rel=0.02)
    off_grid = abs(np.sin(4 * np.arctan2(SOUTH, EAST))) > 0.7  # half way between the eight neighbours
    assert flux[ring & off_grid].mean() == pytest.approx(flux[ring & ~off_grid].mean(), rel=0.02)


def build_channel_and_fan(degrees):
    """Return the elevation of a gorge that opens onto a fan at the grid center, and its upstream sources."""
    downslope_m, cross_slope_m = rotate_coordinates(degrees)
    gorge = -0.4 * downslope_m + 0.5 * np.sqrt(cross_slope_m**2 + 30**2) * np.clip(-downslope_m / 150, 0, 1)
    elevation = np.where(
        downslope_m < 0,
        gorge,
        -0.2 * np.hypot(downslope_m, cross_slope_m) + 0.2 * abs(cross_slope_m) * np.exp(-downslope_m / 60),
    )
    return elevation, 4000.0 * (np.hypot(downslope_m + 900, cross_slope_m) < 100)


@pytest.mark.parametrize("degrees", [0, 30])
def test_channel_flux_is_conserved_on_the_fan(degrees):
    elevation, sources = build_channel_and_fan(degrees)
    flux = compute_flux(elevation, NO_ANGLE_LIMIT._replace(length_m=2000), sources)
    downslope_m, cross_slope_m = rotate_coordinates(degrees)
    in_gorge, on_fan = (
        abs(downslope_m + 315) < 90,
        (downslope_m > 0) & (abs(np.hypot(downslope_m, cross_slope_m) - 900) < 90),
    )
    for section, path_m in (in_gorge, 585), (on_fan, 1800):  # each is six steps long
        assert flux[section].sum() / 6 == pytest.approx(sources.sum() * np.exp(-path_m / 2000), rel=0.08)
    width_m = [
        np.sqrt(np.average(cross_slope_m[section_mask] ** 2, weights=flux[section_mask]))
        for section_mask in (in_gorge, on_fan)
    ]
    assert width_m[0] < 50
    assert width_m[1] > 200


def test_rotation_equivariance():
    unrotated, rotated = (
        compute_flux(z, CHANNEL_PARAMETERS, sources) for z, sources in map(build_channel_and_fan, (0, 30))
    )
    unrotated_resampled = map_coordinates(unrotated, np.array(rotate_coordinates(30)) / CELL_M + 80, order=1)
    assert np.corrcoef(np.ravel(unrotated_resampled), np.ravel(rotated))[0, 1] > 0.97


@pytest.mark.parametrize("depression", ["pit", "flat"])
def test_particles_cross_pits_and_flats(depression):
    plane = -0.4 * SOUTH
    terraced = -0.4 * np.where(SOUTH < 90, np.minimum(SOUTH, 0), SOUTH)
    elevation = terraced if depression == "flat" else np.where((SOUTH == 0) & (abs(EAST) < 900), plane - 16, plane)
    sources = 9.0 * (SOUTH == -240)
    below = compute_flux(elevation, NO_ANGLE_LIMIT, sources)[(SOUTH >= 210) & (SOUTH <= 330) & (abs(EAST) < 600)]
    assert below.mean() == pytest.approx(9 * np.exp(-np.arange(450, 571, 30) / 300).mean(), rel=0.1)


def test_runout_on_valley_floor_ends_at_reach_angle():
    sources = 9.0 * (SOUTH == -600)  # 420 m above the floor, so a line at 20° meets the floor 570 m out
    flux = compute_flux(-0.7 * np.minimum(SOUTH, 0), RunoutParameters(20, 5000, sharpness=200), sources)[
        :, 30:130
    ].mean(axis=1)
    end_m = (420 + RELEASE_HEIGHT_M) / np.tan(np.radians(20)) - 600
    assert flux[SOUTH[:, 0] < end_m - 150][65:].min() > 5
    assert not flux[SOUTH[:, 0] > end_m + 60].any()


def test_block_size_and_worker_invariance():
    elevation, sources = build_channel_and_fan(30)
    expected = compute_flux(elevation, CHANNEL_PARAMETERS, sources + 0.3, block_size=200)
    with running_on(workers=3):
        np.testing.assert_allclose(
            compute_flux(elevation, CHANNEL_PARAMETERS, sources + 0.3, block_size=37), expected, rtol=1e-4
        )


def test_defaults_match_swiss_measurements(shared):
    landslides = gpd.read_file(shared / "swiss_storms" / "landslides.gpkg")
    angles_deg = np.array([19, 22, 25, 28, 32, 37])
    measured = [(landslides.reach_angle.dropna() < angle + 0.1).mean() for angle in angles_deg]
    gradients = np.tan(np.radians(angles_deg))
    np.testing.assert_allclose(
        compute_reach_probability([HILLSLOPE_PARAMETERS._replace(mixture_weight=1)], 0, gradients), measured, atol=0.07
    )
    assert (
        compute_reach_probability([HILLSLOPE_PARAMETERS, CHANNEL_PARAMETERS], 0, gradients) > np.array(measured) - 0.01
    ).all()
    assert landslides.runout_m.median() < HILLSLOPE_PARAMETERS.length_m * np.log(2) < landslides.runout_m.quantile(0.75)


ROWS, COLUMNS = np.indices((60, 70))
SCARP = np.float32(500 + 300 * (1 - np.tanh((ROWS - 20) / 6)) / 2 + 3 * np.sin(COLUMNS / 3))  # falls to the south
STEEP = abs(ROWS - 19) < 4
FOOT = np.s_[31:36, 10:60]


def write_scarp_study(directory, **options):
    return write_study(directory, sample_weighted_cells(STEEP, 100), dem=SCARP, factors={}, **options)


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scarp")
    return map_study(write_scarp_study(directory), directory / "out", "logistic", report=False)


def test_scarp_foot_is_in_high_runout_zones(result):
    assert (result.zones[FOOT] <= 2).all()
    assert (read_raster(result.folder / "reach_zones.tif")[FOOT] >= 4).mean() > 0.9
    assert (read_raster(result.folder / "reach_zones.tif")[:10] == 1).all()  # the plateau above
    assert result.run["marks"] == "sources"
    assert result.metrics["reach"] is None
    assert not result.run["reach"]["fitted"]

    (explanation,) = explain(result.folder, "{},{}".format(*result.grid.get_cell_centers(33 * 70 + 35)))
    main_source = explanation["threats"][0]
    assert explanation["reach"] == read_raster(result.folder / "reach.tif")[33, 35]
    assert main_source["direction"] == "north"
    assert STEEP.flat[result.grid.locate_cells(np.array([main_source["x"]]), np.array([main_source["y"]]))]
    assert main_source["drop_m"] > 50


def test_saved_model_reproduces_runout_and_quick_runs_skip_it(result, tmp_path):
    with running_on(tile_cells=23):
        predict(result.folder, result.folder.parent, tmp_path / "again")
    np.testing.assert_array_equal(
        *(read_raster(directory / "reach.tif") for directory in (result.folder, tmp_path / "again"))
    )
    map_study(result.folder.parent, tmp_path / "quick", "logistic", quick=True)
    map_study(write_study(tmp_path, dem=None), tmp_path / "flat", "logistic", report=False)
    assert [path.parent.name for path in tmp_path.glob("*/reach.tif")] == ["again"]


def test_sources_outside_the_mapped_area_contribute_runout(tmp_path):
    area = (COLUMNS < 35) | (ROWS > 27)  # in the east, only the foot is mapped
    map_study(
        write_scarp_study(tmp_path, area=np.uint8(area)), tmp_path / "out", "logistic", report=False, trust_maps=False
    )
    runout = read_raster(tmp_path / "out" / "reach.tif")
    assert np.array_equal(np.isfinite(runout), area)
    assert runout[31:36, 50:60].mean() > 0.5


def test_user_reach_angle_limits_runout(tmp_path):
    study = write_scarp_study(tmp_path)
    study.write_text(study.read_text() + "\n[runout]\nreach_angle = 35")
    result = map_study(study, tmp_path / "out", "logistic", report=False, trust_maps=False)
    assert (read_raster(tmp_path / "out" / "reach_zones.tif")[34:] == 1).all()
    assert "35°" in result.run["reach"]["basis"]
    for line, message in [
        ("reach_angle = 95", "runout.reach_angle: Input should be less"),
        ("angle = 20", "not a key"),
    ]:
        study.write_text(study.read_text().rpartition("\n")[0] + f"\n{line}")
        with pytest.raises(InputError, match=message):
            map_study(study, tmp_path / "out")


def write_outlines(study, length_m):
    crowns = build_points(sample_weighted_cells(STEEP & (COLUMNS % 2 == 0), 60)).get_coordinates().to_numpy()
    boxes = shapely.box(crowns[:, 0] - 14, crowns[:, 1] - length_m, crowns[:, 0] + 14, crowns[:, 1] + 14)
    gpd.GeoSeries(boxes, crs=UTM).to_file(study.parent / "slides.gpkg")
    return study


def map_outlines(directory, length_m, inventory_keys="", runout_keys=""):
    """Map the scarp from outlines that run `length_m` south, with further keys for the study file."""
    study = write_outlines(write_scarp_study(directory), length_m)
    inventory = f'{{ path = "slides.gpkg"{inventory_keys} }}'
    study.write_text(study.read_text().replace('"slides.gpkg"', inventory) + f"\n[runout]\n{runout_keys}")
    return map_study(study, directory / "out", "logistic", report=False, trust_maps=False)


def compute_default_reach(result):
    stack = load_sample_set(result.folder.parent).stack
    sources = compute_source_density(result.susceptibility, stack, None)
    return compute_runout_susceptibility(
        RoutingTerrain(stack), [HILLSLOPE_PARAMETERS, CHANNEL_PARAMETERS], result.susceptibility, sources
    )[:, :]


def test_runout_parameters_are_fitted_to_declared_outlines_and_saved(tmp_path):
    distal_means = []
    for length_m in 160, 600:
        result = map_outlines(tmp_path / str(length_m), length_m, ', outlines = "whole", part = "source"')
        assert result.run["reach"]["fitted"]
        assert result.metrics["reach"]["toes"] == 60
        distal_means.append(read_raster(result.folder / "reach.tif")[35:40].mean())
    assert distal_means[1] > distal_means[0] + 0.2
    assert result.metrics["reach"]["auc"] > result.metrics["reach"]["auc_of_susceptibility"] + 0.1
    assert select_runout_parameters(read_study(result.folder.parent), load_model(result.folder)).kinds == [
        RunoutParameters(kind["reach_angle_deg"], kind["length_m"], kind["share"], kind["sharpness"])
        for kind in result.run["reach"]["kinds"]
    ]


@pytest.mark.parametrize("inventory_keys", ["", ', part = "source"', ', outlines = "source"'])
def test_outlines_not_declared_whole_never_lower_the_default_reach(tmp_path, inventory_keys):
    result = map_outlines(tmp_path, 160, inventory_keys)
    assert (read_raster(result.folder / "reach.tif") >= compute_default_reach(result) - 1e-6).all()
    assert result.metrics["reach"] is None
    assert result.run["reach"]["tracks"]["measured"] is None
    assert not load_model(result.folder).runout_parameters
    assert result.run["marks"] == ("sources" if inventory_keys else "outlines")


@pytest.mark.parametrize(("runout_keys", "is_too_short"), [("", False), ("length_m = 50", True)])
def test_model_is_checked_against_measured_outlines(tmp_path, runout_keys, is_too_short):
    result = map_outlines(tmp_path, 600, ', outlines = "whole"', runout_keys)
    measured, modelled = (result.run["reach"]["tracks"][key] for key in ("measured", "modelled"))
    crown_rows, columns = np.divmod(sample_weighted_cells(STEEP & (COLUMNS % 2 == 0), 60), 70)
    fall_m = np.median(SCARP[crown_rows, columns] - SCARP[crown_rows + 20, columns])
    assert measured["median_length_m"] == pytest.approx(600, abs=CELL_M)
    assert measured["median_reach_angle_deg"] == pytest.approx(np.degrees(np.arctan(fall_m / 600)), abs=1)
    assert (modelled["median_length_m"] < 450) == is_too_short
    assert any("reach is too short" in warning for warning in result.metrics["warnings"]) == is_too_short
    assert f"a median length of {measured['median_length_m']:.0f} m" in result.run["reach"]["basis"]


def open_stack(directory, elevation, **options):
    return FactorStack(
        load_layers(read_study(write_study(directory, dem=np.float32(elevation), factors={}, **options)))
    )


@pytest.mark.parametrize("parameter_sets", [[HILLSLOPE_PARAMETERS], [HILLSLOPE_PARAMETERS, CHANNEL_PARAMETERS]])
def test_reported_medians_match_monte_carlo_simulation(tmp_path, parameter_sets):
    # Particles start 100 m above a flat floor, on a 35° slope. Each sample draws an angle limit and a length limit.
    gradient = np.tan(np.radians(35))
    rng = np.random.default_rng(0)
    angle_deg, length_m, _, sharpness = rng.choice(parameter_sets, 100_000, p=get_normalized_weights(parameter_sets)).T
    limit_gradients = np.tan(np.radians(angle_deg)) * np.exp(rng.logistic(size=len(angle_deg)) / sharpness)
    on_slope_m = np.where(limit_gradients > gradient, RELEASE_HEIGHT_M / (limit_gradients - gradient), np.inf)
    lengths_m = np.minimum.reduce([rng.exponential(length_m), on_slope_m, (100 + RELEASE_HEIGHT_M) / limit_gradients])
    angles_deg = np.degrees(np.arctan2(np.minimum(gradient * lengths_m, 100), lengths_m))

    parameter_sets = [
        parameters._replace(mixture_weight=fraction)
        for parameters, fraction in zip(parameter_sets, get_normalized_weights(parameter_sets), strict=True)
    ]
    terrain = RoutingTerrain(open_stack(tmp_path, 500 + np.maximum(100 - gradient * CELL_M * (ROWS - 5), 0)))
    starts = pd.Series(5 * 70 + np.arange(20, 50))
    modelled = summarize_tracks(ModeledPaths(terrain, starts, parameter_sets).compute_tracks(parameter_sets))
    assert modelled.median_length_m == pytest.approx(np.median(lengths_m), abs=CELL_M / 2)
    assert modelled.p90_length_m == pytest.approx(np.quantile(lengths_m, 0.9), abs=CELL_M)
    assert modelled.median_reach_angle_deg == pytest.approx(np.median(angles_deg), abs=4)  # one cell at the foot


def get_normalized_weights(parameter_sets):
    fractions = np.array([parameters.mixture_weight for parameters in parameter_sets])
    return fractions / fractions.sum()


def test_upper_thirds_of_real_tracks_leave_their_toes_in_the_high_zones(shared, tmp_path):
    study = read_study(shared / "olivares" / "outlines.toml")
    sample_set, inventory, _ = read_run_inputs(study, seed=0)
    upper_thirds, _ = extract_source_areas(inventory.landslide_cells, sample_set.stack.layers.elevation)
    grid = sample_set.stack.grid
    centers = shapely.points(*grid.get_cell_centers(upper_thirds.cell.to_numpy()))
    cell_polygons = gpd.GeoDataFrame(
        geometry=shapely.buffer(centers, grid.transform.a / 2, cap_style="square"), crs=grid.crs
    )
    cell_polygons.dissolve(upper_thirds.landslide.to_numpy()).to_file(tmp_path / "thirds.gpkg")
    clipped_study = Study(dem=study.dem.path, area=study.area.path, inventory=tmp_path / "thirds.gpkg")
    result = map_study(clipped_study, tmp_path / "out", report=False, trust_maps=False)
    assert (read_raster(result.folder / "reach_zones.tif").flat[inventory.toes.cell] >= 4).mean() >= 0.9


@pytest.mark.parametrize(
    "missing_mask", [ROWS < 22, (abs(ROWS - 20) < 3) & (abs(COLUMNS - 35) < 30)], ids=["clip", "void"]
)
def test_cells_below_missing_slopes_are_unassessed(result, tmp_path, missing_mask):
    study = write_study(tmp_path, dem=np.where(missing_mask, np.nan, SCARP), factors={})
    (tmp_path / "slides.gpkg").unlink()
    clipped = predict(result.folder, study, tmp_path / "out", quick=True)
    is_threatened = (read_raster(result.folder / "reach_zones.tif") >= 4) & (ROWS > 25) & (abs(COLUMNS - 35) < 25)
    assert is_threatened.sum() > 500
    assert (result.images["applicability"][is_threatened] == 1).mean() > 0.9
    assert (clipped.images["applicability"][is_threatened] == 0).mean() > 0.98
    assert clipped.metrics["applicability"]["below_edge_share"] > 0.1


@pytest.mark.parametrize(
    "elevation",
    [
        np.full(ROWS.shape, 500),
        500 + 0.3 * simulate_field(4),
        2000 - 15 * np.hypot(ROWS - 30, COLUMNS - 35),
        np.where(ROWS < 30, SCARP - 3 * np.sin(COLUMNS / 3), np.nan),
    ],
    ids=["flat", "noisy plain", "whole hill", "coast below a plateau"],
)
def test_non_rising_edges_are_not_masked(tmp_path, elevation):
    assert not compute_below_edge_mask(open_stack(tmp_path, elevation)).any()


def test_below_edge_mask_follows_the_studys_reach_angle(tmp_path):
    elevation = np.where(ROWS < 22, np.nan, SCARP)
    default_mask = compute_below_edge_mask(open_stack(tmp_path / "default", elevation))
    short_mask = compute_below_edge_mask(
        open_stack(tmp_path / "short", elevation, extra="runout = { reach_angle = 45 }")
    )
    assert short_mask[22:30, 10:60].all()
    assert not short_mask[45:, 10:60].any()
    assert default_mask[45:55, 10:60].mean() > 0.5


def test_below_edge_mask_has_no_seam_between_blocks(tmp_path, monkeypatch):
    stack = open_stack(tmp_path, np.where(simulate_field(5) > 1.5, np.nan, HILLS))
    expected = compute_below_edge_mask(stack)[:, :]
    monkeypatch.setattr("landslide_lsm.runout.routing.ROUTING_BLOCK_SIZE", 17)
    monkeypatch.setattr("landslide_lsm.runout.dem_edges.ROUTING_BLOCK_SIZE", 13)
    assert 0.1 < expected.mean() < 0.9
    np.testing.assert_array_equal(compute_below_edge_mask(stack)[:, :], expected)


def test_below_edge_mask_reaches_the_edge_of_a_fine_dem(tmp_path):
    study = write_study(tmp_path, factors={})
    save_raster(tmp_path / "dem.tif", np.float32(500 - 0.5 * ROWS), transform=TRANSFORM @ Affine.scale(1 / 30))
    assert compute_below_edge_mask(FactorStack(load_layers(read_study(study))))[:30, 24:40].all()


def test_part_source_trains_on_the_upper_third(tmp_path):
    study = write_outlines(write_scarp_study(tmp_path), 255)  # nine cells each
    whole_outlines = load_sample_set(study)
    study.write_text(study.read_text().replace('"slides.gpkg"', '{ path = "slides.gpkg", part = "source" }'))
    sources = load_sample_set(study)
    crowns = whole_outlines.landslide_cells.groupby("landslide").cell.min()
    assert (sources.landslide_cells.groupby("landslide").size() == 3).all()
    assert (sources.landslides.cell == crowns + 70).all()
