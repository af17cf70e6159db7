"""Edge-case studies produce a valid map or an `InputError`."""

import json

import numpy as np
import pytest
from studies import HILLS, PRONE, RAIN, ROCK, SHAPE, limit_epochs, sample_weighted_cells, simulate_field, write_study

from landslide_lsm import InputError, map_study
from landslide_lsm.pipeline.model_registry import MODELS

ROWS, COLUMNS = np.indices(SHAPE)
CONSTANT = np.full(SHAPE, 7.5, "f4")
STUDIES = {
    "no DEM": {"dem": None},
    "no factor": {"factors": {}, "cells": sample_weighted_cells(np.exp(HILLS / 30), 120)},
    "constant, single-class and duplicate factors": {
        "factors": {"rain": RAIN, "again": RAIN, "constant": CONSTANT, "one class": np.ones(SHAPE, "u1")}
    },
    "wide flats": {"dem": np.maximum(HILLS, 1040).round()},
    "a level DEM": {"dem": CONSTANT},
    "20 landslides": {"cells": sample_weighted_cells(np.exp(3 * RAIN), 20)},
    "names of built-in factors": {
        "factors": {"slope": RAIN, "dem ": ROCK, "aspect": (RAIN * 50) % 360, "steepness": simulate_field(9)}
    },
    "huge values": {"factors": {"rain": 1e20 * RAIN}},
}


@pytest.mark.parametrize("model", ["ensemble", "logistic", "svm"])
@pytest.mark.parametrize("case", STUDIES)
def test_edge_case_study_is_fully_mapped_with_high_auc(tmp_path, case, model):
    result = map_study(write_study(tmp_path, **STUDIES[case]), tmp_path / "out", model, report=False)
    assert ((result.susceptibility > 0) & (result.susceptibility < 1)).all()
    assert result.metrics["auc"] > 0.7
    assert result.zone_table.held_out_landslides.sum() == result.run["landslides"]["used"]


@pytest.mark.parametrize("model", MODELS)
def test_every_model_fits_few_landslides_and_redundant_factors(tmp_path, model):
    factors = {"rain": RAIN, "again": RAIN, "constant": CONSTANT, "rock": ROCK}
    study = write_study(tmp_path, sample_weighted_cells(np.exp(4 * RAIN), 15), dem=None, factors=factors)
    scores = map_study(study, tmp_path / "out", limit_epochs(model, 2), quick=True).susceptibility
    assert scores[RAIN > 1].mean() > scores[RAIN < 0].mean()
    assert np.isfinite(scores).all()


def test_fold_without_landslides_is_skipped(tmp_path):
    odd_rows, odd_columns = (index // np.sqrt(RAIN.size / 36) % 2 == 1 for index in (ROWS, COLUMNS))
    study = write_study(tmp_path, sample_weighted_cells(PRONE * ~(odd_rows & odd_columns), 90))
    folds = map_study(study, tmp_path / "out", "logistic", report=False).metrics["folds"]
    assert len(folds) == 3
    assert sum(fold["landslides"] for fold in folds) == 90


def test_single_block_inventory_has_an_unbounded_auc_interval(tmp_path):
    cells = sample_weighted_cells((ROWS < 9) & (COLUMNS < 9), 30)
    declared_result = map_study(write_study(tmp_path, cells, extra='surveyed = "all"'), tmp_path / "out", report=False)
    assert tuple(declared_result.metrics["auc_interval"]) == (0, 1)
    assert declared_result.metrics["warnings"]
    undeclared_result = map_study(write_study(tmp_path, cells), tmp_path / "out", report=False)
    assert undeclared_result.run["search"]["unsearched_share"] > 0.9
    assert any("get recorded" in warning for warning in undeclared_result.metrics["warnings"])


@pytest.mark.parametrize(
    "scheme", ["natural-breaks", "geometrical-intervals", "quantiles", "equal-intervals", "captured"]
)
def test_two_distinct_scores_give_a_low_and_a_high_zone(tmp_path, scheme):
    weak_rock_mask = np.uint8(ROCK == 2)
    study = write_study(
        tmp_path, sample_weighted_cells(1 + 4 * weak_rock_mask, 150), dem=None, factors={"weak": weak_rock_mask}
    )
    result = map_study(study, tmp_path / "out", "frequency-ratio", zones=scheme, quick=True)
    (low,), (high,) = np.unique(result.zones[weak_rock_mask == 0]), np.unique(result.zones[weak_rock_mask == 1])
    assert low < high == 5
    assert result.zone_table.area_share.sum() == pytest.approx(1)


def test_constant_factor_gives_a_uniform_score(tmp_path):
    result = map_study(write_study(tmp_path, dem=None, factors={"constant": CONSTANT}), tmp_path / "out")
    assert (result.susceptibility == 0.5).all()
    assert (result.zones == 3).all()
    assert result.metrics["auc"] == 0.5
    assert "no better than chance" in (tmp_path / "out" / "report.html").read_text()


def test_unicode_names_and_paths(tmp_path):
    names = {"降雨量": RAIN, "пласт/صخر": ROCK}
    result = map_study(write_study(tmp_path / "汉中 ñ", factors=names), tmp_path / "نقشه", "logistic", quick=True)
    assert set(names) <= set(json.loads((result.folder / "run.json").read_bytes())["factors"])


def test_nodata_cells_are_unmapped_and_counted(tmp_path):
    cells = sample_weighted_cells(PRONE, 120)
    study = write_study(tmp_path, cells, factors={"rain": np.where(ROWS < 10, np.nan, RAIN)})
    result = map_study(study, tmp_path / "out", quick=True)
    assert (np.isnan(result.susceptibility) == (ROWS < 10)).all()
    assert ((result.zones == 0) == (ROWS < 10)).all()
    (cost,) = (row for row in result.run["layer_costs"] if row["layer"] == "rain")
    assert (cost["area_km2"], cost["landslides"]) == (pytest.approx(700 * 900 / 1e6), (cells < 700).sum())


@pytest.mark.parametrize(
    ("count", "message"), [(3, "only 3 of its 3 landslides"), (RAIN.size - 20, "almost no other surveyed ground")]
)
def test_too_few_or_too_many_landslides_are_rejected(tmp_path, count, message):
    with pytest.raises(InputError, match=f"slides.gpkg: .*{message}"):
        map_study(write_study(tmp_path, np.arange(count)), tmp_path / "out")
    assert not (tmp_path / "out").exists()
