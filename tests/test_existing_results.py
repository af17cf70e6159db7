"""Existing results under other commands, and after their files are moved, edited or deleted."""

import json
import shutil
from types import SimpleNamespace

import geopandas as gpd
import nbformat
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression
from studies import PRONE, RAIN, ROCK, SHAPE, build_points, sample_weighted_cells, write_study

import landslide_lsm as lsm
from landslide_lsm.outputs.result_directory import list_relative_file_names, stage_output_directory
from landslide_lsm.reporting.paper_reports import get_report_notebook_path

EXPOSURE = 'exposure = { people = { path = "homes.gpkg", field = "people" } }\nunits = "slopes"'


@pytest.fixture(scope="module")
def original_result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished") / "area"
    study = write_study(directory, extra=EXPOSURE, surveyed=np.uint8(np.indices(SHAPE)[1] < 50))
    build_points(np.arange(0, 4000, 100), people=[10] * 39 + [-9999]).to_file(study.with_name("homes.gpkg"))
    return lsm.map_study(study, study.with_name("out!"), "logistic", report=False)


@pytest.fixture
def result(original_result, tmp_path):
    """A result and its study, whose files are restored after the test."""
    directory = original_result.folder.parent
    backup_directory = shutil.copytree(directory, tmp_path / "backup")
    yield original_result
    shutil.rmtree(directory, ignore_errors=True)
    backup_directory.rename(directory)


def test_other_commands_preserve_a_map_in_their_directory(result):
    study, before = result.folder.parent, {path: path.read_bytes() for path in result.folder.rglob("*.*")}
    lsm.write_factors(study, result.folder, ["slope", "relief"])
    lsm.compare(study, result.folder, "logistic")
    lsm.write_factors(study, result.folder, "slope")
    with pytest.raises(lsm.InputError, match="holds the model and its own map"):
        lsm.predict(result.folder, study, result.folder)
    assert before == {path: path.read_bytes() for path in before}
    assert all((result.folder / name).exists() for name in ("slope.tif", "comparison.csv", "relief.tif"))


def test_draft_ignores_output_files(tmp_path):
    study = write_study(tmp_path)
    lsm.map_study(study, tmp_path, "logistic", quick=True)
    lsm.write_factors(study, tmp_path)
    study.unlink()
    files = {path.name for path in lsm.read_study(lsm.draft_study(tmp_path)).list_files()}
    assert files == {"study.toml", "dem.tif", "slides.gpkg", "factor_0.tif", "factor_1.tif"}


def test_densities_use_surveyed_area_and_exposure_skips_nodata(result):
    table = result.zone_table
    assert table.surveyed_km2.sum() == pytest.approx(60 * 50 * 900 / 1e6)
    np.testing.assert_allclose(table.training_per_km2, table.training_landslides / table.surveyed_km2)
    assert pd.read_csv(result.folder / "exposure.csv").amount.sum() == 390


def test_study_and_result_are_relocatable(result, tmp_path):
    moved = result.folder.parent.rename(tmp_path / "elsewhere") / result.folder.name
    pd.testing.assert_frame_equal(lsm.rezone(moved, "natural-breaks"), result.zone_table)
    (location,) = lsm.explain(moved, "{},{}".format(*result.grid.get_cell_centers(100)))
    assert location["score"] == pytest.approx(result.susceptibility.flat[100])


@pytest.mark.parametrize("name", ["susceptibility.tif", "landslide_scores.csv", "training_ground.tif", "../homes.gpkg"])
def test_rezone_reports_a_missing_required_file(result, name):
    (result.folder / name).unlink()
    with pytest.raises(lsm.InputError, match=f"{name.strip('./')}: the file (was deleted|has moved)"):
        lsm.rezone(result.folder, "quantiles")


def test_rezone_writes_missing_outputs_again(result, tmp_path):
    expected_directory = shutil.copytree(result.folder, result.folder.with_name("expected"))
    lsm.rezone(expected_directory, "quantiles")
    with (result.folder / "zoning.gpkg").open("ab") as file:
        file.write(b"an edit")
    with pytest.raises(lsm.InputError, match="zoning.gpkg: the file was edited.*move or rename"):
        lsm.rezone(result.folder, "quantiles")
    (result.folder / "zoning.gpkg").rename(tmp_path / "edited.gpkg")
    rewritten_names = ["priorities.csv", "exposure.csv", "zones.tif", "zones.qml", "reach.qml", "model/zones.json"]
    for name in ["units.gpkg", "uncertainty.tif", *rewritten_names]:
        (result.folder / name).unlink()
    (result.folder / "units.qml").write_text("edited")

    assert lsm.rezone(result.folder, "quantiles").attrs["missing_outputs"] == ["uncertainty.tif"]
    assert set(list_relative_file_names(expected_directory)) - set(list_relative_file_names(result.folder)) == {
        "uncertainty.tif"
    }
    assert (result.folder / "units.qml").read_text() == "edited"
    for name in rewritten_names:
        assert (result.folder / name).read_bytes() == (expected_directory / name).read_bytes()
    for name, layer in [("units", "units"), ("zoning", "zoning"), ("zoning", "landslides"), ("zoning", "unassessed")]:
        actual, expected = (
            gpd.read_file(shutil.copy(directory / f"{name}.gpkg", tmp_path), layer=layer)
            for directory in (result.folder, expected_directory)
        )
        pd.testing.assert_frame_equal(actual, expected)


def test_rezone_never_writes_a_zoning_without_its_unassessed_layer(result):
    for name in "zoning.gpkg", "applicability.tif":
        (result.folder / name).unlink()
    with pytest.raises(lsm.InputError, match="applicability.tif: the file was deleted"):
        lsm.rezone(result.folder, "quantiles")


def test_smaller_run_discards_outputs_only_with_overwrite(result, tmp_path):
    study, file_names = result.folder.parent, list_relative_file_names(result.folder)
    other_model = lsm.map_study(study, tmp_path / "other", "logistic", quick=True).folder
    with pytest.raises(lsm.InputError, match="would delete .* priorities.csv, .* zoning.gpkg, .* --overwrite"):
        lsm.map_study(study, result.folder, quick=True)
    with pytest.raises(lsm.InputError, match="result's applicability.tif, fold_maps.npy, uncertainty.tif, and"):
        lsm.map_study(study, result.folder, report=False, trust_maps=False)
    with pytest.raises(lsm.InputError, match="result's fold_maps.npy, model, uncertainty.tif, and"):
        lsm.predict(other_model, study, result.folder)
    assert list_relative_file_names(result.folder) == file_names
    lsm.map_study(study, result.folder, "logistic", quick=True, overwrite=True)
    assert list_relative_file_names(result.folder) == list_relative_file_names(other_model)


def test_equal_or_larger_run_needs_no_overwrite(tmp_path):
    study = write_study(tmp_path, surveyed=np.uint8(np.indices(SHAPE)[1] < 50))
    lsm.map_study(study, tmp_path / "out", "logistic", quick=True)
    write_study(tmp_path, extra='surveyed = "all"')
    result = lsm.map_study(study, tmp_path / "out", "logistic", report=False)
    assert not (result.folder / "training_ground.tif").exists()
    for _ in range(2):
        assert lsm.predict(result.folder, study, tmp_path / "predicted", quick=True).metrics["same_ground"]


def test_factors_and_samples_discard_outputs_only_with_overwrite(tmp_path):
    study, output_directory = write_study(tmp_path), tmp_path / "out"
    lsm.write_samples(study, output_directory, factors="slope,rain", patch=3)
    with pytest.raises(lsm.InputError, match="would delete the earlier result's patches.npz"):
        lsm.write_samples(study, output_directory, factors="slope,rain")
    lsm.write_samples(study, output_directory, factors="slope,rain", overwrite=True)
    assert not (output_directory / "patches.npz").exists()

    lsm.write_factors(study, output_directory)
    expected_classes = pd.read_csv(output_directory / "classes.csv")
    (output_directory / "classes.csv").unlink()
    lsm.write_factors(study, output_directory, "rain")
    assert set(pd.read_csv(output_directory / "classes.csv").itertuples(False)) == set(
        expected_classes.itertuples(False)
    )
    write_study(tmp_path, factors={"rock": ROCK})
    with pytest.raises(lsm.InputError, match="would delete the earlier result's rain.tif"):
        lsm.write_factors(study, output_directory)
    lsm.write_factors(study, output_directory, overwrite=True)
    assert not (output_directory / "rain.tif").exists()


@pytest.mark.parametrize(
    ("paper", "parameters", "overwrite", "expected_message"),
    [
        ("hanzhong", {}, False, "hanzhong report would replace the moxi report"),
        ("moxi", {"quick": "true"}, False, "quick report would replace the full report"),
        ("moxi", {"quick": "false"}, False, "the notebook started"),
        ("hanzhong", {"quick": True}, True, "the notebook started"),
    ],
)
def test_report_replaces_a_different_report_only_with_overwrite(
    tmp_path, monkeypatch, paper, parameters, overwrite, expected_message
):
    def abort_notebook(*arguments):
        raise lsm.InputError("test", "the notebook started", "")

    study = write_study(tmp_path)
    earlier_run = {"input_path": str(get_report_notebook_path("moxi")), "parameters": {"study": str(study)}}
    with stage_output_directory(tmp_path / "out", [], kind="report") as staging_directory:
        nbformat.write(
            nbformat.v4.new_notebook(metadata={"papermill": earlier_run}), staging_directory / "report.ipynb"
        )
    monkeypatch.setattr("landslide_lsm.reporting.paper_reports.run_notebook", abort_notebook)
    with pytest.raises(lsm.InputError, match=expected_message):
        lsm.paper_report(paper, study, tmp_path / "out", parameters, overwrite=overwrite)


def test_insufficient_disk_space_is_rejected_before_fitting(tmp_path, monkeypatch):
    study = write_study(tmp_path)
    # One block of 65,536 cells: 0.6 MB for a quick map, and 1.3 MB for a full one.
    monkeypatch.setattr("shutil.disk_usage", lambda directory: SimpleNamespace(free=800_000))
    model_directory = lsm.map_study(study, tmp_path / "quick", "logistic", quick=True).folder
    monkeypatch.delattr("landslide_lsm.pipeline.map.fit_recipe")
    monkeypatch.delattr("landslide_lsm.pipeline.predict.predict_raster")
    for command in lsm.map_study, lsm.write_factors, lambda *arguments: lsm.predict(model_directory, *arguments):
        with pytest.raises(lsm.InputError, match="full: the run needs at least"):
            command(study, tmp_path / "full")


def test_predict_validates_zone_edges_units_and_ranges(result, tmp_path):
    other = write_study(tmp_path / "other", factors={"rain": 1000 * RAIN, "rock": ROCK})
    assert "rain is outside the" in lsm.predict(result.folder, other, tmp_path / "a", quick=True).run["notes"][0]
    (result.folder / "model" / "zones.json").write_text(json.dumps({"edges": [0.7, 0.2]}))
    with pytest.raises(lsm.InputError, match="no zone edges"):
        lsm.predict(result.folder, other, tmp_path / "b", quick=True)
    text = other.read_text().replace('"factor_0.tif"', '{ path = "factor_0.tif", unit = "mm" }')
    other.write_text(text)
    lsm.map_study(other, tmp_path / "c", "logistic", quick=True, seed=np.int64(3))
    other.write_text(text.replace('"mm"', '"inch"'))
    with pytest.raises(lsm.InputError, match="in mm, but this layer is in inch"):
        lsm.predict(tmp_path / "c", other, tmp_path / "d", quick=True)


def test_layer_named_like_a_factor_group_has_separate_importance(tmp_path):
    study = write_study(tmp_path, factors={"drainage": RAIN})
    assert lsm.map_study(study, tmp_path / "out", report=False).metrics["importance"][0]["factors"] == ["drainage"]


@pytest.mark.parametrize(
    "options",
    [{"seed": -1}, {"seed": None}, {"model": None}, {"model": LogisticRegression}, {"model": LinearRegression()}],
)
def test_invalid_python_arguments_raise_input_error(tmp_path, options):
    with pytest.raises(lsm.InputError, match=f"^{next(iter(options))}: "):
        lsm.map_study(write_study(tmp_path), tmp_path / "out", **options)


@pytest.mark.parametrize(
    ("columns", "where", "encoding", "expected"),
    [
        ({"landslide": [1, 0], "landslide_type": ["a", "a"]}, "landslide_type = 'a'", "utf-8", 60),
        ({"kind": ["Slide.", "ｓｌｉｄｅ", "slides"]}, "kind = 'slide'", "utf-8", 80),
        ({"landslide": ["oui", "non"]}, "1", "utf-8", 60),
        ({"landslide": ["yes"] * 6 + ["no"] * 5 + ["maybe"]}, "1", "utf-8", "it holds 'maybe'"),
        ({"landslide": ["yes"] * 6 + ["no"] * 5 + ["maybe"]}, "landslide != 'no'", "utf-8", 70),
        ({"typ": ["Rutschung", "Geländeanriss"]}, "typ = 'Rutschung'", "cp1252", 60),
        (
            {"typ": ["Rutschung", "Geländeanriss"]},
            "typ IN ('Rutschung', 'Geländeanriss')",
            "cp1252",
            "never holds",
        ),
        ({"滑坡": ["是", "否"]}, "1", "gbk", "encoding = "),
    ],
)
def test_non_landslide_rows_are_filtered_or_rejected(tmp_path, columns, where, encoding, expected):
    study = write_study(tmp_path, extra='crs = "EPSG:32643"')
    table = (
        build_points(sample_weighted_cells(PRONE, 120))
        .get_coordinates()
        .assign(**{k: np.resize(v, 120) for k, v in columns.items()})
    )
    table.to_csv(tmp_path / "slides.csv", index=False, encoding=encoding)
    study.write_text(study.read_text().replace('"slides.gpkg"', f'{{ path = "slides.csv", where = "{where}" }}'))
    if isinstance(expected, str):
        assert expected in str(lsm.check_study(study).problems[0])
    else:
        assert lsm.map_study(study, tmp_path / "out", "logistic", quick=True).run["landslides"]["used"] == expected
