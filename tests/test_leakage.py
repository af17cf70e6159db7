"""Held-out metrics are leakage-free and agree with published results."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from affine import Affine
from sklearn.cluster import KMeans
from sklearn.neighbors import KNeighborsClassifier
from studies import (
    HILLS,
    PRONE,
    RAIN,
    ROCK,
    SHAPE,
    build_points,
    read_raster,
    sample_weighted_cells,
    save_raster,
    simulate_field,
    write_study,
)

from landslide_lsm import map_study, write_example
from landslide_lsm.evaluation.cross_validation import CrossValidationResult, cross_validate
from landslide_lsm.models.estimator import get_fitted_state
from landslide_lsm.models.forest import Forest
from landslide_lsm.models.recipe import fit_recipe
from landslide_lsm.pipeline.model_registry import resolve_recipe
from landslide_lsm.sampling.sample_set import load_sample_set
from landslide_lsm.sampling.splits import make_random_splits, make_spatial_splits, split_by_folds

WEST = np.indices(SHAPE)[1] < 40


def test_logistic_regression_reproduces_published_ecuador_auc(shared, tmp_path):
    """Geocomputation with R, chapter 12: 0.773 with k-means folds and 0.810 with random ones, in 100 repeats."""
    table = pd.read_csv(shared / "ecuador" / "lsl.csv")
    transform = Affine(10, 0, table.x.min() - 5, 0, -10, table.y.max() + 5)
    columns, rows = np.int64(~transform @ (table.x, table.y))
    shape, names = (rows.max() + 1, columns.max() + 1), ["slope", "cplan", "cprof", "elev", "log10_carea"]
    for name in names:  # only the table's cells have data, so they are the only reference cells
        image = np.full(shape, np.nan, "f4")
        image[rows, columns] = table[name]
        save_raster(tmp_path / f"{name}.tif", image, "EPSG:32717", transform)
    factors = "".join(f'{name} = "{name}.tif"\n' for name in names)
    study = f"crs = 'EPSG:32717'\ninventory = '{shared / 'ecuador' / 'lsl.csv'}'\n[factors]\n{factors}"
    (tmp_path / "study.toml").write_text(study)
    sample_set, recipe = load_sample_set(tmp_path), resolve_recipe("logistic")
    assert (len(sample_set.landslides), len(sample_set.background)) == (175, 174)  # one cell is in the table twice

    def split_by_kmeans(seed):
        kmeans = KMeans(5, init="random", n_init=1, random_state=seed).fit(np.column_stack([rows, columns]))
        return split_by_folds(sample_set, lambda cells: kmeans.predict(np.column_stack(np.divmod(cells, shape[1]))))

    def compute_mean_fold_auc(splits):  # as the book does; `auc` weights them by their landslides, and comes out higher
        return np.mean([CrossValidationResult([fold]).auc for fold in cross_validate(recipe, splits).folds])

    spatial_auc = np.mean([compute_mean_fold_auc(split_by_kmeans(seed)) for seed in range(100)])
    random_auc = np.mean(
        [compute_mean_fold_auc(make_random_splits(sample_set, seed, fold_count=5)) for seed in range(100)]
    )
    print(f"k-means folds {spatial_auc:.3f}, random folds {random_auc:.3f}")
    assert spatial_auc == pytest.approx(0.773, abs=0.02)
    assert random_auc == pytest.approx(0.810, abs=0.02)


def test_random_landslides_give_chance_auc_and_a_warning(tmp_path):
    result = map_study(
        write_study(tmp_path, sample_weighted_cells(np.ones(SHAPE), 500)), tmp_path / "out", report=False
    )
    assert result.metrics["auc"] == pytest.approx(0.5, abs=0.04)
    assert result.metrics["warnings"][0].startswith("This map tests no better than chance")
    assert abs(result.susceptibility - 0.5).mean() < 0.05  # the scores stay near the neutral value


def test_spatial_memorization_inflates_only_random_fold_auc(tmp_path):
    north, east = np.float32(np.indices(SHAPE))
    clusters = sample_weighted_cells(np.exp(4 * simulate_field(7, smoothness=1.2)), 300)
    study = write_study(tmp_path, clusters, dem=None, factors={"north": north + 0.5, "east": east + 0.5})
    metrics = map_study(study, tmp_path / "out", KNeighborsClassifier(3), report=False).metrics
    assert metrics["auc_random_folds"] > metrics["auc"] + 0.1
    assert not (tmp_path / "out" / "model").exists()


def test_no_gain_over_slope_baseline_gives_a_warning(tmp_path):
    steepness = np.hypot(*np.gradient(HILLS))
    study = write_study(tmp_path, sample_weighted_cells(steepness**4, 100))
    assert "slope alone" in map_study(study, tmp_path / "out", "svm", report=False).metrics["warnings"][0]


@pytest.mark.parametrize("model", ["ensemble", "information-value"])
def test_unsurveyed_cells_do_not_affect_the_model(tmp_path, model):
    west, far_east = np.indices(SHAPE)[1] < 27, np.indices(SHAPE)[1] > 58  # further apart than any factor's window
    cells = sample_weighted_cells(PRONE, 150)
    changed = {"rain": np.where(far_east, -RAIN, RAIN), "rock": np.where(far_east, 1, ROCK).astype("u1")}
    studies = [
        write_study(tmp_path / "a", cells, surveyed=np.uint8(west)),
        write_study(tmp_path / "b", cells[west.flat[cells]], factors=changed, surveyed=np.uint8(west)),
    ]
    first, second = (fit_recipe(resolve_recipe(model), load_sample_set(study)) for study in studies)
    np.testing.assert_equal(get_fitted_state(first.estimator), get_fitted_state(second.estimator))
    np.testing.assert_equal(first.calibration, second.calibration)


def test_training_fold_uses_no_test_cells(tmp_path):
    sample_set, recipe = load_sample_set(write_example(tmp_path, 100, 120)), resolve_recipe("gam")
    for split in make_spatial_splits(sample_set):
        sampled_cells = []

        def record_samples(sample_set, names, rng, sampled_cells=sampled_cells):
            samples = recipe.sampler(sample_set, names, rng)
            sampled_cells += [*samples.cells, *sample_set.reference_cells]
            return samples

        cross_validate(replace(recipe, sampler=record_samples), [split], fit_model=fit_recipe)
        assert len(sampled_cells) > 1000
        assert not set(sampled_cells) & {*split.test.reference_cells, *split.test.landslide_cells.cell}


def test_temporal_split_and_test_inventory_are_evaluated_separately(tmp_path):
    early, late = sample_weighted_cells(np.exp(2 * RAIN), 140), sample_weighted_cells(np.exp(-2 * RAIN), 60)
    study = write_study(tmp_path, extra='test_inventory = "other.gpkg"')
    years = np.r_[np.full(130, 2005), np.full(10, np.nan), np.full(60, 2010)]
    build_points(np.r_[early, late], year=years).to_file(tmp_path / "slides.gpkg")
    build_points(
        np.r_[early[:5], np.setdiff1d(sample_weighted_cells(np.exp(2 * RAIN), 60, 1), np.r_[early, late])[:30]]
    ).to_file(tmp_path / "other.gpkg")
    metrics = map_study(study, tmp_path / "out", "logistic", report=False).metrics

    expected = {"split_year": 2010, "trained": 130, "tested": 60, "undated": 10, "dominant_year": 2005}
    assert expected.items() <= metrics["in_time"].items()
    assert metrics["in_time"]["auc"] < 0.25  # later landslides have the opposite relation to rain
    assert (metrics["test_inventory"]["landslides"], metrics["test_inventory"]["already_known"]) == (30, 5)
    assert metrics["test_inventory"]["auc"] > 0.65


def test_dissimilar_cells_are_outside_the_area_of_applicability(tmp_path):
    wet_mask = np.indices(SHAPE)[1] > 55
    study = write_study(tmp_path, dem=None, factors={"rain": RAIN + 20 * wet_mask}, surveyed=np.uint8(WEST))
    result = map_study(study, tmp_path / "out", "logistic", report=False)
    applicability = read_raster(tmp_path / "out" / "applicability.tif")
    assert (applicability[wet_mask] == 0).all()
    assert applicability[WEST].mean() > 0.9
    assert result.metrics["applicability"]["outside_share"] == pytest.approx((applicability == 0).mean())


@pytest.mark.parametrize(
    ("area", "forest_auc"), [("ecuador", 0.813), ("gerecse", 0.797), ("kaghan", 0.832), ("south_tyrol", 0.805)]
)
def test_default_model_exceeds_random_forest_auc_on_real_areas(shared, area, forest_auc):
    assert (
        forest_auc
        < cross_validate(resolve_recipe("ensemble"), make_spatial_splits(load_sample_set(shared / area))).auc
        < 0.9
    )


def test_test_inventory_outside_survey_uses_local_reference_cells(tmp_path):
    rain = np.where(WEST, RAIN, RAIN + 3)  # the east is wetter all over, and its landslides fall at random
    study = write_study(tmp_path, factors={"rain": rain}, extra='test_inventory = "east.gpkg"', surveyed=np.uint8(WEST))
    build_points(sample_weighted_cells(~WEST, 300)).to_file(tmp_path / "east.gpkg")
    metrics = map_study(study, tmp_path / "out", "logistic", report=False).metrics
    assert metrics["test_inventory"]["auc"] == pytest.approx(0.5, abs=0.05)


def test_memorized_background_does_not_inflate_prediction_curve(tmp_path):
    shape = (320, 320)
    study = write_study(tmp_path, dem=None, factors={f"noise {n}": simulate_field(n, 0.1, shape) for n in range(3)})
    build_points(sample_weighted_cells(np.ones(shape), 4000), shape).to_file(tmp_path / "slides.gpkg")
    metrics = map_study(study, tmp_path / "out", Forest(trees=20), report=False, trust_maps=False).metrics
    assert np.interp(0.5, *metrics["curves"]["success"]) > 0.9  # the forest memorises its samples
    assert np.interp(0.5, *metrics["curves"]["prediction"]) == pytest.approx(0.5, abs=0.025)
