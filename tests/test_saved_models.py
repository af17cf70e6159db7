"""Saved models open whole in later versions, and are checked against the study that they are applied to.

Each `saved_models/format_N/` holds what a release of that format version wrote: a simulated study, one model of each
kind with its map of that study, and one whole `result`. Format 3 added one key to format 2, so it has only the models
that exercise that key or are new. Never regenerate them: a change that breaks these tests needs a new format version
and a migration. To add the fixture of a new kind of model, run this file as a script.
"""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
from studies import RAIN, ROCK, read_raster, write_study

from landslide_lsm import InputError, explain, load_model, map_study, predict, read_study, rezone
from landslide_lsm.models.storage import FORMAT_VERSION, save_model
from landslide_lsm.pipeline.model_registry import MODELS
from landslide_lsm.pipeline.runout import select_runout_parameters
from landslide_lsm.runout.dem_edges import compute_below_edge_mask
from landslide_lsm.runout.particle_tracking import CHANNEL_PARAMETERS, HILLSLOPE_PARAMETERS
from landslide_lsm.sampling.sample_set import load_sample_set

FIXTURES = Path(__file__).parent / "saved_models"
FORMAT_1 = FIXTURES / "format_1"
FORMAT_2 = FIXTURES / "format_2"
FROZEN_MODELS = sorted(path.relative_to(FIXTURES).with_suffix("").as_posix() for path in FIXTURES.glob("*/*.npy"))
RECENT_MODELS = [name for name in FROZEN_MODELS if not name.startswith("format_1/")]
MODELS_WITHOUT_FIXTURE = sorted(set(MODELS) - {Path(name).name for name in RECENT_MODELS})


def copy_frozen_result(source_directory, target_directory):
    """Copy a frozen result with its study, and return the result's directory."""
    for name in "result", "study":
        shutil.copytree(source_directory / name, target_directory / name)
    return target_directory / "result"


def test_every_model_has_a_frozen_fixture():
    assert MODELS_WITHOUT_FIXTURE == []


def test_current_format_has_a_frozen_fixture():
    assert f"format_{FORMAT_VERSION}/logistic" in FROZEN_MODELS


@pytest.mark.parametrize("name", FROZEN_MODELS)
def test_frozen_model_reproduces_its_map(tmp_path, name):
    model_directory = FIXTURES / name
    scores = predict(model_directory, model_directory.parent / "study", tmp_path, quick=True).susceptibility
    expected = np.load(FIXTURES / f"{name}.npy")
    # Another processor may round a factor to the other side of a tree's split threshold, in a rare cell.
    assert np.isclose(scores[::2, ::2], expected, atol=2e-3, equal_nan=True).mean() > 0.99


@pytest.mark.parametrize("name", RECENT_MODELS)
def test_frozen_model_is_saved_again_with_the_same_keys_and_values(tmp_path, name):
    save_model(load_model(FIXTURES / name), tmp_path / "model")
    directories = FIXTURES / name, tmp_path / "model"
    expected_description, description = (json.loads((path / "model.json").read_bytes()) for path in directories)
    rewritten = {"sha256": description["sha256"], "format_version": FORMAT_VERSION}
    assert description == {"travel_is_declared": False} | expected_description | rewritten
    expected_arrays, arrays = (dict(np.load(path / "arrays.npz")) for path in directories)
    np.testing.assert_equal(arrays, expected_arrays)


def test_format_1_settings_are_migrated():
    assert json.loads((FORMAT_1 / "dadrcnn" / "model.json").read_text())["settings"]["most_rounds"] == 60
    network = load_model(FORMAT_1 / "dadrcnn").estimator
    assert (network.max_epochs, network.augment, len(network.validation_rows_)) == (60, True, 10)


@pytest.mark.usefixtures("text_only_pages")
def test_format_1_result_supports_rezone_explain_and_predict(tmp_path):
    result_directory = copy_frozen_result(FORMAT_1, tmp_path)
    scores = read_raster(result_directory / "susceptibility.tif")
    assert rezone(result_directory, "quantiles").held_out_landslides.sum() == 24
    auc = json.loads((FORMAT_1 / "result" / "metrics.json").read_bytes())["auc"]
    assert f"Right {100 * auc:.0f} times in 100" in (result_directory / "report.html").read_text("utf-8")
    assert explain(result_directory, "400315,3799985")[0]["score"] == pytest.approx(scores[0, 10], abs=1e-4)
    prediction = predict(result_directory, tmp_path / "study", tmp_path / "applied")
    np.testing.assert_allclose(prediction.susceptibility, scores, atol=1e-4)
    assert "does not record the ground" in (prediction.folder / "report.html").read_text("utf-8")


@pytest.mark.usefixtures("text_only_pages")
def test_format_2_result_supports_rezone(tmp_path):
    result_directory = copy_frozen_result(FORMAT_2, tmp_path)
    frozen_table = pd.read_csv(FORMAT_2 / "result" / "zones.csv")
    table = rezone(result_directory, "quantiles:3", ["green", "amber", "red"])
    assert table.area_share.tolist() == pytest.approx([1 / 3] * 3, abs=0.01)
    assert table.held_out_landslides.sum() == frozen_table.held_out_landslides.sum()
    assert [path.name for path in (FORMAT_2 / "result").iterdir() if not (result_directory / path.name).exists()] == []
    frozen_zoning, zoning = (
        gpd.read_file(path / "zoning.gpkg", layer="zoning") for path in (FORMAT_2 / "result", result_directory)
    )
    report = (result_directory / "report.html").read_text("utf-8")
    assert "The reach may be too short" in report
    assert "held-out toes" not in report
    assert set(zoning["name"]) <= {"green", "amber", "red"}
    assert shapely.area(zoning.geometry.array).sum() == pytest.approx(shapely.area(frozen_zoning.geometry.array).sum())


def test_format_2_result_supports_explain(tmp_path):
    (expected,) = json.loads((FORMAT_2 / "result" / "run.json").read_bytes())["locations"]
    (location,) = explain(copy_frozen_result(FORMAT_2, tmp_path), f"{expected['x']},{expected['y']}")
    assert location["score"] == pytest.approx(expected["score"], abs=1e-4)
    assert location["effects"] == pytest.approx(expected["effects"], abs=1e-3)
    assert location["reach"] == pytest.approx(expected["reach"])


@pytest.mark.usefixtures("text_only_pages")
def test_format_2_result_supports_predict(tmp_path):
    prediction = predict(FORMAT_2 / "result", FORMAT_2 / "study", tmp_path)
    np.testing.assert_allclose(
        prediction.susceptibility, read_raster(FORMAT_2 / "result" / "susceptibility.tif"), atol=1e-4
    )
    assert (prediction.images["zones"] == read_raster(FORMAT_2 / "result" / "zones.tif")).mean() > 0.99
    below_edge = compute_below_edge_mask(load_sample_set(FORMAT_2 / "study").stack)[:, :]
    frozen_applicability = read_raster(FORMAT_2 / "result" / "applicability.tif")
    expected = np.where(below_edge & (frozen_applicability == 1), 0, frozen_applicability)
    assert (prediction.images["applicability"] == expected).mean() > 0.99

    # The runout parameters were fitted to undeclared polygons, so they may only raise the default runout.
    record = prediction.run["reach"]
    assert record["kinds"] == [
        dict(zip(("reach_angle_deg", "length_m", "share", "sharpness"), kind, strict=True))
        for kind in (HILLSLOPE_PARAMETERS, CHANNEL_PARAMETERS)
    ]
    assert record["alternative_kinds"] == json.loads((FORMAT_2 / "result" / "run.json").read_bytes())["reach"]["kinds"]
    increase = read_raster(tmp_path / "reach.tif") - read_raster(FORMAT_2 / "result" / "reach.tif")
    assert np.nanmin(increase) > -1e-3
    assert np.nanmax(increase) > 0.1


def test_format_3_model_keeps_its_fitted_runout_parameters():
    model = load_model(FIXTURES / "format_3" / "logistic")
    selection = select_runout_parameters(read_study(FIXTURES / "format_3" / "study"), model)
    assert selection.is_fitted
    assert [list(kind) for kind in selection.kinds] == model.runout_parameters


@pytest.fixture(scope="module")
def training_result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    return map_study(write_study(directory), directory / "out", quick=True)


def test_classes_are_matched_by_value_and_unseen_classes_reported(training_result, tmp_path):
    rock = ROCK.copy()
    rock[:3, :3] = 0  # sorts first, so every other class has another code in this study
    result = predict(
        training_result.folder,
        write_study(tmp_path, factors={"rock": rock, "rain": RAIN}),
        tmp_path / "out",
        quick=True,
    )
    np.testing.assert_array_equal(result.susceptibility[34:], training_result.susceptibility[34:])
    assert np.isfinite(result.susceptibility).all()
    assert "has not seen, and treats as unknown: '0'" in result.run["notes"][0]


def test_wetter_scenario_enlarges_the_top_zone(training_result, tmp_path):
    study = write_study(tmp_path, factors={"rock": ROCK, "rain": RAIN + 1})
    (tmp_path / "slides.gpkg").unlink()
    assert (
        predict(training_result.folder, study, tmp_path / "out", quick=True).zone_table.area_share[4]
        > 2 * training_result.zone_table.area_share[4]
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"factors": {"rock": ROCK}}, "lacks what the model needs: 'rain'"),
        ({"dem": None}, "lacks what the model needs: 'dem'"),
        ({"factors": {"rock": RAIN, "rain": RAIN}}, "took 'rock' as categorical"),
        ({"factors": {"rock": ROCK + 10, "rain": RAIN}}, "none of the classes of 'rock'"),
        ({"extra": "cell_size = 90"}, "cell size is 90 m, and the model was fitted to cells of 30 m"),
    ],
)
def test_incompatible_study_is_rejected(training_result, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        predict(training_result.folder, write_study(tmp_path, **change), tmp_path / "out", quick=True)


def test_corrupt_or_newer_model_is_rejected(training_result, tmp_path):
    directory = shutil.copytree(training_result.folder / "model", tmp_path / "model")
    (directory / "arrays.npz").write_bytes((directory / "arrays.npz").read_bytes()[:-100])
    with pytest.raises(InputError, match="changed since it was saved"):
        load_model(directory)
    (directory / "model.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="version 99, is newer"):
        load_model(directory)


if __name__ == "__main__":
    fixture_directory = FIXTURES / f"format_{FORMAT_VERSION}"
    for name in MODELS_WITHOUT_FIXTURE:
        with TemporaryDirectory() as output_directory:
            result = map_study(fixture_directory / "study", output_directory, name, quick=True)
            np.save(fixture_directory / f"{name}.npy", result.susceptibility[::2, ::2])
            shutil.copytree(Path(output_directory, "model"), fixture_directory / name)
