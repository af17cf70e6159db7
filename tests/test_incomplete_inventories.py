"""Inventory gaps, sampling bias and optimistic metrics, on simulated terrain with a known landslide density."""

from dataclasses import replace

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
from scipy.ndimage import distance_transform_edt, gaussian_filter
from scipy.stats import spearmanr
from studies import (
    TRANSFORM,
    build_points,
    read_raster,
    sample_weighted_cells,
    save_raster,
    simulate_field,
    write_study,
)

from landslide_lsm import InputError, check_study, explain, map_study, predict, read_study
from landslide_lsm.models.calibration import compute_relative_density
from landslide_lsm.models.estimator import get_fitted_state
from landslide_lsm.models.recipe import fit_recipe
from landslide_lsm.pipeline.input_validation import read_run_inputs
from landslide_lsm.pipeline.model_registry import resolve_recipe
from landslide_lsm.sampling.sample_set import compute_surveyed_mask, load_sample_set
from landslide_lsm.sampling.splits import make_inventory_splits, make_random_splits, make_temporal_split, split_by_folds

SHAPE = (110, 140)
ROWS, COLUMNS = np.indices(SHAPE)
EAST = COLUMNS >= 80
UNTILTED_HILLS = 1000 + 70 * simulate_field(1, shape=SHAPE)
HILLS = UNTILTED_HILLS + 8 * COLUMNS.astype("f4")  # higher in the east, which a model can learn
SLOPE = np.degrees(np.arctan(np.hypot(*np.gradient(HILLS, 30))))
TRUE_DENSITY = np.exp(SLOPE / 7)


def write_simulated_study(directory, density, count=300, dem=HILLS, factors=None, **options):
    study = write_study(directory, dem=dem, factors=factors or {}, **options)
    build_points(sample_weighted_cells(density, count), SHAPE).to_file(directory / "slides.gpkg")
    return study


def replace_landslides(sample_set, cells):
    landslides = pd.DataFrame({"cell": cells, "year": np.nan})
    return replace(
        sample_set, landslides=landslides, landslide_cells=landslides[["cell"]].reset_index(names="landslide")
    )


def compute_low_zone_fraction(result, density):
    return np.average(result.zones <= 2, weights=density)


def test_unsurveyed_half_is_detected_and_not_classified_low(tmp_path):
    detected_result = map_study(write_simulated_study(tmp_path / "a", TRUE_DENSITY * ~EAST), tmp_path / "found")
    uncorrected_result = map_study(
        write_simulated_study(tmp_path / "b", TRUE_DENSITY * ~EAST, extra='surveyed = "all"'),
        tmp_path / "all",
        quick=True,
    )
    declared_result = map_study(
        write_simulated_study(tmp_path / "c", TRUE_DENSITY * ~EAST, surveyed=np.uint8(~EAST)),
        tmp_path / "told",
        quick=True,
    )
    assert (
        compute_low_zone_fraction(detected_result, TRUE_DENSITY * EAST)
        < compute_low_zone_fraction(declared_result, TRUE_DENSITY * EAST) + 0.05
        < 0.4
    )
    assert compute_low_zone_fraction(uncorrected_result, TRUE_DENSITY * EAST) > 2 * compute_low_zone_fraction(
        detected_result, TRUE_DENSITY * EAST
    )
    assert uncorrected_result.run["search"]["unsearched_km2"] == 0

    unsearched = read_raster(detected_result.folder / "training_ground.tif") == 0
    assert unsearched[EAST].mean() > 0.9
    assert unsearched[~EAST].mean() < 0.1
    assert not read_raster(detected_result.folder / "applicability.tif")[unsearched].any()
    assert np.isfinite(detected_result.susceptibility).all()
    page = (detected_result.folder / "report.html").read_text("utf-8")
    assert page.index(f"No landslides are recorded on {unsearched.mean():.0%} of") < page.index('class="new-page"')
    true_count = 300 * TRUE_DENSITY[unsearched].sum() / TRUE_DENSITY[~EAST].sum()
    assert detected_result.run["search"]["expected_landslides"] == pytest.approx(true_count, rel=0.15)
    predicted = predict(detected_result.folder, tmp_path / "a", tmp_path / "predicted", quick=True)
    np.testing.assert_array_equal(predicted.susceptibility, detected_result.susceptibility)
    assert "in a gap of the inventory. No landslides are recorded" in (detected_result.folder / "map.html").read_text(
        "utf-8"
    )
    assert check_study(tmp_path / "a").table.loc["surveyed", "cover"] == f"{1 - unsearched.mean():.1%}"

    remote_cell = np.ravel_multi_index((50, 130), SHAPE)
    (location,) = explain(detected_result.folder, "{},{}".format(*detected_result.grid.get_cell_centers(remote_cell)))
    assert location["score"] == pytest.approx(detected_result.susceptibility.flat[remote_cell], abs=1e-6)
    assert "distance from the searched ground" in location["effects"]


@pytest.mark.parametrize("count", [12, 40, 300, 2000])
def test_complete_inventory_beside_a_plain_has_no_gap(tmp_path, count):
    dem = np.where(EAST, 900 + simulate_field(2, shape=SHAPE), HILLS)
    study = write_simulated_study(tmp_path, TRUE_DENSITY * (COLUMNS < 79), count, dem)
    assert np.mean(compute_surveyed_mask(load_sample_set(study, incomplete=True))) > 0.97


def compute_gap_mask(study):
    sample_set = load_sample_set(study, incomplete=True)
    return np.asarray(sample_set.stack.valid_mask & ~compute_surveyed_mask(sample_set))


def set_where(study, where, file_name="slides.gpkg"):
    study.write_text(study.read_text().replace('"slides.gpkg"', f'{{ path = "{file_name}", where = "{where}" }}'))


def test_clustering_correction_halves_false_gaps(tmp_path, monkeypatch):
    sample_set = load_sample_set(write_simulated_study(tmp_path, TRUE_DENSITY), incomplete=True)

    def compute_gap_fraction(seed):
        parents = np.isin(np.arange(TRUE_DENSITY.size), sample_weighted_cells(np.ones(SHAPE), 60, seed)).reshape(SHAPE)
        cells = sample_weighted_cells(TRUE_DENSITY * gaussian_filter(parents.astype(float), 3), 600, seed)
        return replace_landslides(sample_set, cells).completeness.gaps.contains(sample_set.reference_cells).mean()

    gap_fraction = np.mean([compute_gap_fraction(seed) for seed in range(10)])
    monkeypatch.setattr(
        "landslide_lsm.sampling.completeness.compute_effective_count", lambda _, observed: observed.sum()
    )
    assert gap_fraction < np.mean([compute_gap_fraction(seed) for seed in range(10)]) / 2


@pytest.mark.parametrize("area", ["ecuador", "gorkha"])
def test_real_complete_inventory_has_no_gap(shared, area):
    assert not compute_gap_mask(shared / area).any()


@pytest.mark.parametrize(
    ("center", "radius", "is_gap"), [((55, 70), 17, False), ((0, 0), 34, True), ((55, 70), 36, True)]
)
def test_small_empty_region_is_a_gap_unless_enclosed(tmp_path, center, radius, is_gap):
    empty_mask = np.hypot(ROWS - center[0], COLUMNS - center[1]) < radius
    gap_mask = compute_gap_mask(write_simulated_study(tmp_path, TRUE_DENSITY * ~empty_mask, 1000, UNTILTED_HILLS))
    assert gap_mask[empty_mask].mean() > 0.7 if is_gap else not gap_mask.any()


def test_gap_boundary_follows_ridges_and_streams(tmp_path):
    # Ridges and streams run east to west, every 10 rows. The inventory ends obliquely to them.
    dem = np.float32(1000 + 15 * abs(ROWS % 20 - 10) + COLUMNS)
    gap_mask = compute_gap_mask(write_simulated_study(tmp_path, ROWS < 45 + COLUMNS / 20, 600, dem))
    first_rows = gap_mask.argmax(axis=0)
    assert gap_mask[70:].all()
    assert np.isin(first_rows % 10, [9, 0, 1]).mean() > 0.9


def test_gap_detection_without_a_dem(tmp_path):
    gap_mask = compute_gap_mask(
        write_simulated_study(tmp_path, ~EAST, dem=None, factors={"rain": simulate_field(2, shape=SHAPE)})
    )
    assert (gap_mask == EAST).mean() > 0.95


@pytest.mark.parametrize(("eastern_type", "is_gap"), [("flow", False), ("no slide", True)])
def test_filtered_landslides_are_evidence_of_survey_and_stable_points_are_not(tmp_path, eastern_type, is_gap):
    study = write_simulated_study(tmp_path, TRUE_DENSITY)
    cells = sample_weighted_cells(TRUE_DENSITY, 400)
    build_points(cells, SHAPE, type=np.where(EAST.flat[cells], eastern_type, "slide")).to_file(tmp_path / "slides.gpkg")
    set_where(study, "type = 'slide'")
    assert compute_gap_mask(study)[EAST].mean() == pytest.approx(float(is_gap), abs=0.1)


def test_filtered_raster_values_are_evidence_of_survey(tmp_path):
    study = write_simulated_study(tmp_path, TRUE_DENSITY)
    types = np.where(EAST, 1, 0).astype("u1")
    types.flat[sample_weighted_cells(TRUE_DENSITY * ~EAST, 200)] = 2
    save_raster(tmp_path / "slides.tif", types)
    set_where(study, "value = 2", "slides.tif")
    assert not compute_gap_mask(study).any()
    save_raster(tmp_path / "slides.tif", types * ~EAST)
    assert compute_gap_mask(study)[EAST].mean() > 0.9


def test_filtered_inventory_gaps_contain_no_record(shared):
    study = read_study(shared / "south_tyrol")
    inventory = study.inventory.model_copy(update={"where": "movement_1ord = 'rotational slide'"})
    sample_set = load_sample_set(study.model_copy(update={"inventory": inventory}), incomplete=True)
    records = gpd.read_file(inventory.path).to_crs(sample_set.stack.grid.crs).geometry
    cells = sample_set.stack.grid.locate_cells(records.x.to_numpy(), records.y.to_numpy())
    assert len(sample_set.landslides) < len(records) / 2
    assert not sample_set.completeness.gaps.contains(cells[cells >= 0]).any()


def test_filtered_rows_do_not_leak_into_training_folds(tmp_path):
    study = write_simulated_study(
        tmp_path, TRUE_DENSITY, extra='test_inventory = { path = "./slides.gpkg", where = "year = 2020" }'
    )
    cells = sample_weighted_cells(TRUE_DENSITY, 400)
    years = np.where(EAST.flat[cells], 2020, np.resize([2000, 2000, 2010], 400))
    build_points(cells, SHAPE, year=years).to_file(tmp_path / "slides.gpkg")
    set_where(study, "year < 2020")
    sample_set, _, test_inventory = read_run_inputs(read_study(study), 0)
    assert not sample_set.completeness.gaps.mask.any()
    for split in [
        *make_inventory_splits(sample_set, test_inventory),
        make_temporal_split(sample_set),
        *make_random_splits(sample_set),
    ]:
        assert split.train.completeness.gaps.contains(cells[years == 2020]).mean() > 0.8

    is_held_out = (ROWS < 50) & (COLUMNS >= 60)
    train = split_by_folds(sample_set, lambda cells: is_held_out.flat[cells])[-1].train
    assert set(train.filtered_cells) == set(cells[(years == 2020) & ~is_held_out.flat[cells]])


def test_surveyed_stable_lithology_is_not_a_gap(tmp_path):
    stable_rock_mask = EAST & (ROWS > 30) | (simulate_field(5, 2, SHAPE) > 0.4)
    study = write_simulated_study(
        tmp_path, TRUE_DENSITY * np.where(stable_rock_mask, 0.002, 1), factors={"rock": np.uint8(stable_rock_mask)}
    )
    assert np.mean(compute_surveyed_mask(load_sample_set(study, incomplete=True))) > 0.95


def test_stable_lithology_whose_contact_bounds_the_landslides_is_not_a_gap(tmp_path):
    field = simulate_field(4, 12, SHAPE) + COLUMNS / 60
    stable_rock_mask = field > np.quantile(field, 0.65)
    study = write_simulated_study(
        tmp_path, TRUE_DENSITY * ~stable_rock_mask, factors={"rock": np.uint8(stable_rock_mask)}
    )
    assert np.mean(compute_surveyed_mask(load_sample_set(study, incomplete=True))) > 0.95


def test_gap_in_kaghans_early_inventory_covers_later_landslides(shared):
    sample_set = load_sample_set(shared / "kaghan", incomplete=True)
    landslides = sample_set.landslides
    early = sample_set.select_by_masks((landslides.year <= 2006).to_numpy(), sample_set.reference_cells >= 0)
    assert early.completeness.gaps.contains(landslides.cell[landslides.year > 2006].to_numpy()).mean() > 0.2


def test_cells_beyond_a_raster_inventory_are_unsurveyed(tmp_path):
    study = write_simulated_study(tmp_path, TRUE_DENSITY)
    landslides = np.zeros(SHAPE, "u1")
    landslides.flat[sample_weighted_cells(TRUE_DENSITY, 60)] = 1
    save_raster(
        tmp_path / "slides.tif", landslides[:, :130], transform=TRANSFORM
    )  # too narrow a strip to be found as a gap
    study.write_text(study.read_text().replace("slides.gpkg", "slides.tif"))
    result = map_study(study, tmp_path / "out", "logistic", quick=True)
    np.testing.assert_array_equal(read_raster(result.folder / "training_ground.tif"), COLUMNS < 130)
    assert "which lies beyond the inventory's raster" in result.run["notes"][-1]


def test_held_out_landslides_do_not_affect_fold_gaps(tmp_path):
    held_out_mask = (COLUMNS >= 60) & (COLUMNS < 80)
    training_cells = sample_weighted_cells(TRUE_DENSITY * (COLUMNS < 60), 200)
    models = []
    for name, rows in {"north": ROWS < 30, "south": ROWS > 80}.items():
        study = write_simulated_study(tmp_path / name, TRUE_DENSITY)
        build_points(np.r_[training_cells, sample_weighted_cells(held_out_mask & rows, 40)], SHAPE).to_file(
            tmp_path / name / "slides.gpkg"
        )
        split = split_by_folds(load_sample_set(study, incomplete=True), lambda cells: held_out_mask.flat[cells])[-1]
        assert len(split.test.landslides) == 40
        assert split.train.completeness.gaps.mask.any()
        models.append(fit_recipe(resolve_recipe("gam"), split.train))
    np.testing.assert_equal(*(get_fitted_state(model.estimator) for model in models))
    np.testing.assert_equal(*((model.coverage.states, model.coverage.cv_block_size_m) for model in models))


@pytest.mark.parametrize("model", ["ensemble", "forest"])
def test_road_distance_bias_is_corrected(tmp_path, model):
    roads = np.quantile(UNTILTED_HILLS, 0.1) > UNTILTED_HILLS
    distance = distance_transform_edt(~roads)
    recorded_density = TRUE_DENSITY * np.exp(-1.5 * distance / np.median(distance))
    study = write_simulated_study(tmp_path, recorded_density, 500, extra='surveyed = "all"')
    uncorrected = map_study(study, tmp_path / "naive", model, quick=True)
    save_raster(tmp_path / "roads.tif", np.uint8(roads))
    study.write_text(study.read_text() + '\n[bias]\nroads = { path = "roads.tif", kind = "distance" }')
    corrected = map_study(study, tmp_path / "mended", model, quick=True)

    remote = TRUE_DENSITY * (distance > np.median(distance))
    assert compute_low_zone_fraction(corrected, remote) < 0.8 * compute_low_zone_fraction(uncorrected, remote)
    assert spearmanr(corrected.susceptibility.ravel(), TRUE_DENSITY.ravel())[0] > 0.85
    assert compute_relative_density(corrected.susceptibility).mean() == pytest.approx(1, abs=0.05)
    assert not any("roads" in name for name in corrected.run["factors"])


def test_valley_inventory_leaves_steep_high_terrain_unassessed(tmp_path):
    result = map_study(
        write_simulated_study(tmp_path, np.exp(-UNTILTED_HILLS / 25 + 40), dem=UNTILTED_HILLS),
        tmp_path / "out",
        report=False,
    )
    assert result.metrics["auc"] > 0.8
    assert any("get recorded" in warning for warning in result.metrics["warnings"])
    slope_deg = np.degrees(np.arctan(np.hypot(*np.gradient(UNTILTED_HILLS, 30))))
    steep_and_high = (slope_deg > 30) & (np.median(UNTILTED_HILLS) < UNTILTED_HILLS)
    assert read_raster(result.folder / "applicability.tif")[steep_and_high].mean() < 0.1


def test_flat_terrain_does_not_suppress_the_chance_warning(tmp_path):
    dem = np.where(COLUMNS < 70, HILLS, 1200 + simulate_field(3, shape=SHAPE))
    metrics = map_study(write_simulated_study(tmp_path, COLUMNS < 68, 400, dem), tmp_path / "out", report=False).metrics
    assert metrics["auc"] > 0.7
    assert metrics["steep"]["auc"] == pytest.approx(0.5, abs=0.05)
    assert metrics["warnings"][0].startswith("This map tests no better than chance")


def test_poor_temporal_and_external_auc_give_warnings(tmp_path):
    rain = simulate_field(2, 1.5, SHAPE)
    study = write_simulated_study(tmp_path, TRUE_DENSITY, factors={"rain": rain}, extra='test_inventory = "other.gpkg"')
    early, late = (
        sample_weighted_cells(TRUE_DENSITY * np.exp(power * rain), count) for power, count in [(2, 280), (-1, 70)]
    )
    build_points(np.r_[early, late], SHAPE, year=[2000] * 280 + [2010] * 70).to_file(tmp_path / "slides.gpkg")
    build_points(sample_weighted_cells(TRUE_DENSITY * np.exp(-rain), 80, seed=1), SHAPE).to_file(
        tmp_path / "other.gpkg"
    )
    metrics = map_study(study, tmp_path / "out", "logistic", report=False).metrics
    assert metrics["in_time"]["auc"] < metrics["in_time"]["auc_slope_alone"] > 0.7
    assert [warning.partition(",")[0] for warning in metrics["warnings"]] == [
        "On the test inventory",
        "On later landslides",
    ]


@pytest.mark.parametrize(("model", "noise_m"), [("ensemble", 0), ("ensemble", 0.3), ("logistic", 0), ("svm", 0.3)])
def test_single_bluff_in_a_lowland_is_mapped(tmp_path, model, noise_m):
    shape = (200, 250)
    rows, columns = np.indices(shape)
    dem = np.float32(
        10 + 40 * np.exp(-((rows - 100) ** 2) / 800 - (columns - 200) ** 2 / 3) + noise_m * simulate_field(1, 1, shape)
    )
    bluff = np.hypot(*np.gradient(dem, 30)) > 0.35
    study = write_study(tmp_path, dem=dem, factors={})
    build_points(sample_weighted_cells(bluff, 50), shape).to_file(tmp_path / "slides.gpkg")
    result = map_study(study, tmp_path / "out", model, quick=True)
    assert ((result.susceptibility > 0) & (result.susceptibility < 1)).all()
    assert (result.zones[bluff] >= 4).mean() > 0.9
    assert (result.zones[:, :150] <= 2).mean() > 0.9


def test_zones_are_stable_across_seeds(tmp_path):
    study = write_simulated_study(tmp_path, TRUE_DENSITY)
    first, second = (map_study(study, tmp_path / f"{seed}", quick=True, seed=seed) for seed in (1, 2))
    assert 0 < (first.zones != second.zones).mean() < 0.1


def test_exclude_drops_factors_and_groups(tmp_path):
    rock = np.where(ROWS < 5, np.nan, simulate_field(3, shape=SHAPE) > 0).astype("f4")
    study = write_simulated_study(
        tmp_path, TRUE_DENSITY, factors={"rock": rock}, extra='exclude = ["elevation", "curvature", "rock"]'
    )
    result = map_study(study, tmp_path / "out", quick=True)
    assert "slope" in result.run["factors"]
    assert np.isfinite(result.susceptibility).all()
    assert not [name for name in result.run["factors"] if any(word in name for word in ("elev", "curv", "rock"))]
    study.write_text(study.read_text().replace('"elevation"', '"elevaton"'))
    with pytest.raises(InputError, match="'elevaton', which is neither a factor nor a group. Did you mean 'elevation'"):
        map_study(study, tmp_path / "out", quick=True)


@pytest.mark.parametrize("form", ["mask", "inverted", "distance", "nearness"])
def test_factor_derived_from_inventory_is_rejected(tmp_path, form):
    mask = np.isin(np.arange(TRUE_DENSITY.size), sample_weighted_cells(TRUE_DENSITY, 300)).reshape(SHAPE)
    distance = np.float32(distance_transform_edt(~mask))
    leak = {"mask": np.uint8(mask), "inverted": np.uint8(~mask), "distance": distance, "nearness": np.exp(-distance)}
    study = write_simulated_study(tmp_path, TRUE_DENSITY, factors={"scars": leak[form]})
    with pytest.raises(InputError, match="factor_0.tif: 'scars' marks the landslides"):
        map_study(study, tmp_path / "out", quick=True)
    assert "is the inventory" in check_study(study).problems[0].cause


def test_near_perfect_factor_gives_a_warning(tmp_path):
    bare = simulate_field(4, 2, SHAPE) > 1.7
    result = map_study(
        write_simulated_study(tmp_path, bare, 60, factors={"cover": np.uint8(bare)}), tmp_path / "out", quick=True
    )
    assert any("“cover” alone scores almost perfectly" in warning for warning in result.run["warnings"])


@pytest.mark.parametrize("line", ['units = "slides.gpkg"', '[exposure]\nhomes = { path = "slides.gpkg", field = "n" }'])
def test_invalid_units_or_exposure_are_rejected_before_fitting(tmp_path, line, monkeypatch):
    study = write_simulated_study(tmp_path, TRUE_DENSITY)
    study.write_text(study.read_text().replace("[factors]", line))
    monkeypatch.delattr("landslide_lsm.pipeline.map.fit_recipe")
    with pytest.raises(InputError, match="must be polygons|no column"):
        map_study(study, tmp_path / "out")
