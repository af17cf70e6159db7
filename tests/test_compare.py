"""Comparisons on equal inputs and over seeds, and the table of samples."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.naive_bayes import GaussianNB
from studies import RAIN, ROCK, TRANSFORM, write_study
from typer.testing import CliRunner

import landslide_lsm as lsm
from landslide_lsm.cli.app import app
from landslide_lsm.pipeline.model_registry import FACTOR_SETS, SAMPLERS, resolve_recipe


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return write_study(tmp_path_factory.mktemp("study"), factors={"rain": RAIN, "weight": ROCK})


def test_multiple_seeds_aggregate_single_seed_runs(study):
    aggregated = lsm.compare(study, models=["svm"], seed=3, seeds=3)
    single_runs = pd.concat(lsm.compare(study, models=["svm"], seed=seed) for seed in (3, 4, 5))
    assert aggregated.auc_sd[0] == pytest.approx(single_runs.auc.std())
    assert aggregated.auc_sd[0] > 0
    assert aggregated.auc[0] == pytest.approx(single_runs.auc.mean())
    assert aggregated.f1[0] == pytest.approx(single_runs.f1.mean())
    assert single_runs.auc_sd.isna().all()


def test_equal_inputs_apply_to_every_model(study):
    fit_calls = []

    class Spy(GaussianNB):
        def fit(self, X, y, sample_weight=None):
            fit_calls.append((X.shape[1], np.bincount(y, sample_weight), np.bincount(y)))
            return super().fit(X, y, sample_weight)

    logistic = resolve_recipe("logistic")
    other = replace(logistic, factors=lambda sample_set: ["slope"], sampler=resolve_recipe("svm").sampler)
    table = lsm.compare(
        study, models={"a": logistic, "b": other, "spy": Spy()}, factors="rain,slope", sampler="weighted"
    )
    assert table.set_index("model").auc["a"] == table.set_index("model").auc["b"] > 0.7
    assert len(fit_calls) == 4
    for columns, weights, counts in fit_calls:
        assert columns == 2
        assert weights[0] == pytest.approx(weights[1])
        assert counts[0] > 10 * counts[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"factors": "rian"}, "Did you mean 'rain'"), ({"sampler": "best"}, "balanced"), ({"seeds": 0}, "1 or more")],
)
def test_invalid_option_is_rejected(study, options, message):
    with pytest.raises(lsm.InputError, match=message):
        lsm.compare(study, models="logistic", **options)


def test_command_writes_pairwise_differences_and_their_assumptions(study, tmp_path):
    command_line = (
        f"compare {study} --out {tmp_path} --model logistic,svm,gam --factors usual --sampler balanced --seeds 2"
    )
    output = CliRunner().invoke(app, command_line.split(), catch_exceptions=False).output
    for text in output, (tmp_path / "comparison.tex").read_text("utf-8"):
        assert "threshold of 0.5" in text
        assert "1:1" in text
    table = pd.read_csv(tmp_path / "comparison.csv", index_col="model")
    pairs = pd.read_csv(tmp_path / "differences.csv")
    assert len(pairs) == 3
    assert table.notna().all(axis=None)
    np.testing.assert_allclose(pairs.difference, table.auc[pairs.model].to_numpy() - table.auc[pairs.other])
    assert list(pairs.p < 0.05) == list(pairs.difference_low > 0)
    assert all((tmp_path / f"{name}.pdf").read_bytes().startswith(b"%PDF") for name in ("comparison", "folds"))


def test_samples_match_layer_values_and_map_folds(study, tmp_path):
    CliRunner().invoke(app, f"samples {study} --out {tmp_path} --patch 3".split(), catch_exceptions=False)
    table = pd.read_csv(tmp_path / "samples.csv")
    columns, rows = np.array(~TRANSFORM @ (table.x, table.y), int)
    np.testing.assert_allclose(table.rain, RAIN[rows, columns], rtol=1e-6)
    np.testing.assert_array_equal(table["weight (factor)"], ROCK[rows, columns])
    with np.load(tmp_path / "patches.npz") as saved:
        rain = saved["patches"][:, list(saved["factors"]).index("rain")]
        assert pd.read_csv(tmp_path / "vif.csv").factor.tolist() == list(saved["factors"])
    np.testing.assert_array_equal(rain[:, 0, 2], np.pad(RAIN, 1, constant_values=np.nan)[rows, columns + 2])

    result = lsm.map_study(study, model="logistic", trust_maps=False, report=False)
    merged = pd.read_csv(result.folder / "landslide_scores.csv").merge(table, on=["x", "y"])
    assert len(merged) == table.label.sum() == 120
    assert merged.fold_x.eq(merged.fold_y).all()


@pytest.mark.parametrize(("factors", "sampler"), list(zip([*FACTOR_SETS, "rain"], SAMPLERS, strict=True)))
def test_sampler_balances_class_weights(study, tmp_path, factors, sampler):
    weights = lsm.write_samples(study, tmp_path, factors=factors, sampler=sampler).groupby("label").weight.sum()
    assert weights[0] == pytest.approx(weights[1])
    assert pd.read_csv(tmp_path / "vif.csv").vif.ge(1 - 1e-9).all()
