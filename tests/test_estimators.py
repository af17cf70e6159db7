"""The estimators conform to scikit-learn's API, and resolve to their recipes when passed as `model`."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.utils.estimator_checks import check_estimator
from studies import write_study
from torch import nn

from landslide_lsm import Factor, map_study, predict
from landslide_lsm.models import estimator as base
from landslide_lsm.models.baselines import GridSearchSvm, Logistic, Svm
from landslide_lsm.models.boosting import BoostedTrees
from landslide_lsm.models.ensemble import Ensemble
from landslide_lsm.models.estimator import Encoder
from landslide_lsm.models.external import ExternalClassifier
from landslide_lsm.models.forest import Forest
from landslide_lsm.models.gam import Gam
from landslide_lsm.papers.custom_network import CustomPatchNetwork
from landslide_lsm.papers.hanzhong.dadrcnn import PatchNetwork
from landslide_lsm.papers.hanzhong.experiments import PreprocessedSvm
from landslide_lsm.papers.moxi.coupled import InformationValueClassifier
from landslide_lsm.papers.moxi.dnn import Dnn
from landslide_lsm.papers.moxi.information import BivariateClassifier, ClassWeightEncoder
from landslide_lsm.pipeline.model_registry import MODELS, resolve_recipe


class TabularInputMixin:
    """Broadcasts each row to a patch, because scikit-learn's checks generate only tabular input."""

    batches_per_epoch = (10, 10)
    learning_rate = 0.03

    def get_row_shape(self, columns):
        return (columns,)

    def _fit(self, X, *arguments):
        super()._fit(np.tile(X[..., None, None], (3, 3)), *arguments)

    def _compute_decision_scores(self, X):
        return super()._compute_decision_scores(np.tile(X[..., None, None], (3, 3)))


class TablePatchNetwork(TabularInputMixin, PatchNetwork):
    pass


class TabularCustomNetwork(TabularInputMixin, CustomPatchNetwork):
    pass


class QuickDnn(Dnn):
    max_epochs = 3


class QuickPreparedSvm(PreprocessedSvm):
    @base.sub_estimator
    def svm(self):
        return GridSearchSvm(seed=self.seed, penalties=(10,), gammas=(2,))


def build_linear_network(factors, patch):
    return nn.Sequential(nn.Flatten(), nn.Linear(factors * patch**2, 1))


CLASSIFIERS = [
    Logistic(),
    Svm(),
    Forest(trees=5),
    Gam(),
    BoostedTrees(trees=50),
    Ensemble(),
    ExternalClassifier(classifier=LogisticRegression()),
    BivariateClassifier(),
    InformationValueClassifier(),
    GridSearchSvm(penalties=(1,), gammas=(0.5,)),
    QuickPreparedSvm(),
    QuickDnn(layers=1),
    TablePatchNetwork(architecture="dcnn", patch=3, max_epochs=1),
    TabularCustomNetwork(builder=build_linear_network, patch=3, max_epochs=2),
]

WEIGHT_CHECK = "check_sample_weight_equivalence_on_dense_data"
EXPECTED_FAILURES = {
    Svm: {WEIGHT_CHECK: "gamma comes from the variance of the rows, whatever their weights, as in scikit-learn's SVC"},
    (Svm, GridSearchSvm, PreprocessedSvm): {
        "check_methods_subset_invariance": "a float32 matrix product rounds its last digit by the number of rows"
    },
    ExternalClassifier: {WEIGHT_CHECK: "the encoder scales each row alike, and rounds to float32"},
    Forest: {WEIGHT_CHECK: "each tree draws rows at random, as in scikit-learn's forest"},
    (Gam, BoostedTrees, Ensemble): {WEIGHT_CHECK: "knots, bins and mini-batches come from a random draw of the rows"},
    (BivariateClassifier, InformationValueClassifier): {
        WEIGHT_CHECK: "the published formulas count cells, each of them once"
    },
    (GridSearchSvm, PreprocessedSvm): {WEIGHT_CHECK: "the search deals rows into folds at random"},
    (Dnn, PatchNetwork): {WEIGHT_CHECK: "the validation set and the batches are random rows"},
    PatchNetwork: {
        "check_do_not_raise_errors_in_init_or_set_params": "a bad size is refused before any patch is cut",
        "check_set_params": "so is a number of epochs below 1",
    },
}


def get_class_name(estimator):
    return type(estimator).__name__


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator", [*CLASSIFIERS, Encoder(), ClassWeightEncoder()], ids=get_class_name)
def test_scikit_learn_estimator_checks(estimator):
    expected_failures = {
        k: reason
        for estimator_classes, reasons in EXPECTED_FAILURES.items()
        if isinstance(estimator, estimator_classes)
        for k, reason in reasons.items()
    }
    results = check_estimator(estimator, expected_failed_checks=expected_failures, on_fail=None)
    assert {
        result["check_name"]: repr(result["exception"])[:300] for result in results if result["status"] == "failed"
    } == {}
    assert sum(result["status"] == "passed" for result in results) > 40


def test_every_registered_model_is_checked():
    for name in MODELS:
        assert any(isinstance(classifier, type(resolve_recipe(name).estimator())) for classifier in CLASSIFIERS)


rng = np.random.default_rng(0)
TABLE = pd.DataFrame({"slope": rng.normal(size=300), "rock": rng.choice(["granite", "shale"], 300)})
Y = rng.logistic(size=300) < 3 * TABLE.slope + 2 * (TABLE.rock == "shale") - 1
X = np.column_stack([TABLE.slope, TABLE.rock == "shale"])
FACTORS = (Factor("slope"), Factor("rock", "categorical", classes=("granite", "shale")))


@pytest.mark.parametrize("estimator", CLASSIFIERS, ids=get_class_name)
def test_fit_without_factors_and_with_named_columns(estimator):
    assert roc_auc_score(Y, clone(estimator).fit(X, Y).decision_function(X)) > 0.75
    model = clone(estimator).set_params(factors=FACTORS)
    scores = model.fit(X, Y).decision_function(X)
    np.testing.assert_array_equal(model.fit(TABLE[["rock", "slope"]], Y).decision_function(TABLE), scores)
    for extra_columns in np.c_[X, X], TABLE.assign(rain=1.0):
        with pytest.raises(ValueError, match="features|factors are"):
            model.decision_function(extra_columns)
        with pytest.raises(ValueError, match="shape|factors are"):
            clone(model).fit(extra_columns, Y)


@pytest.mark.parametrize(
    ("estimator", "parameters"),
    [
        (Ensemble(), {"seed": 5}),
        (Logistic(), {"factors": FACTORS}),
        (InformationValueClassifier(), {"classifier": "SVM"}),
        (InformationValueClassifier(FACTORS), {"edges": {"slope": [0.0]}}),
        (BivariateClassifier(), {"formula": "frequency-ratio"}),
    ],
    ids=str,
)
def test_parameters_propagate_to_sub_estimators(estimator, parameters):
    before = estimator.fit(X, Y).decision_function(X)
    after = estimator.set_params(**parameters).fit(X, Y).decision_function(X)
    expected_scores = type(estimator)(**estimator.get_params(deep=False)).fit(X, Y).decision_function(X)
    assert np.array_equal(after, expected_scores)
    assert not np.allclose(after, before)


def test_grid_search_selects_the_better_parameter():
    search = GridSearchCV(BoostedTrees(FACTORS), {"trees": [1, 100]}, scoring="neg_log_loss", cv=3).fit(TABLE, Y)
    assert search.best_params_ == {"trees": 100}
    patches = np.tile(X[..., None, None], (3, 3))
    search = GridSearchCV(
        CustomPatchNetwork(builder=build_linear_network, patch=3), {"max_epochs": [1, 20]}, scoring="neg_log_loss", cv=2
    )
    assert search.fit(patches, Y).best_params_ == {"max_epochs": 20}


@pytest.mark.parametrize(
    "estimator",
    [
        ExternalClassifier(classifier=LogisticRegression()),
        ExternalClassifier(classifier=KNeighborsClassifier(15)),
        GridSearchSvm(penalties=(1,), gammas=(0.5,), max_samples_per_class=100),
        QuickDnn(layers=1),
    ],
    ids=str,
)
def test_balancing_sample_weights_are_applied(estimator):
    y = np.repeat([1, 0], [100, 6000])
    values = np.random.default_rng(0).normal(size=(len(y), 1)) + 2 * y[:, None]
    predictions = estimator.fit(values, y, np.where(y, 1, 100 / 6000)).predict(values)
    assert 0.7 < predictions[y == 1].mean() < 0.95
    assert 0.05 < predictions[y == 0].mean() < 0.3  # at best 0.84 and 0.16


@pytest.mark.parametrize(
    "estimator", [Ensemble(), InformationValueClassifier(), QuickDnn(layers=1)], ids=get_class_name
)
def test_block_scoring_skips_input_validation(estimator, monkeypatch):
    scores = estimator.fit(X, Y).decision_function(X)
    monkeypatch.delattr(base, "validate_data")
    np.testing.assert_allclose(estimator.score_block(X.T.reshape(2, 100, 3), np.ones((100, 3), bool)), scores, 1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_estimator_instance_resolves_to_its_recipe(name):
    named_recipe = resolve_recipe(name)
    instance_recipe = resolve_recipe(named_recipe.estimator())
    for field in "name", "factors", "sampler", "has_validation_set":
        assert getattr(instance_recipe, field) == getattr(named_recipe, field)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return write_study(tmp_path_factory.mktemp("study"))


def test_ensemble_member_uses_the_ensemble_factors(study, tmp_path):
    trees = map_study(study, tmp_path / "trees", BoostedTrees(trees=50), quick=True)
    assert trees.model.factor_names == map_study(study, tmp_path / "gam", "gam", quick=True).model.factor_names
    assert len(trees.model.estimator.leaf_values_) == 50
    assert not (trees.folder / "model").exists()


@pytest.mark.parametrize(
    "estimator",
    [Ensemble(seed=5, warm_start=0.6), BivariateClassifier([Factor("rain")], edges={"rain": [0.0, 1.0]})],
    ids=get_class_name,
)
def test_custom_parameters_are_used_and_saved(study, tmp_path, estimator):
    result = map_study(study, tmp_path / "map", estimator, quick=True)
    second_result = predict(result.folder, study, tmp_path / "again", quick=True)
    np.testing.assert_allclose(second_result.susceptibility, result.susceptibility, atol=1e-6)
    assert second_result.model.estimator.get_params() | {"factors": ()} == estimator.get_params() | {"factors": ()}


def test_unserializable_parameters_give_a_map_without_a_saved_model(study, tmp_path):
    result = map_study(study, tmp_path, BivariateClassifier(edges={"rain": np.array([0.0, 1.0])}), quick=True)
    assert result.susceptibility.std() > 0
    assert not (tmp_path / "model").exists()


class Bayes(base.Estimator):
    """A subclass that overrides `fit` and `decision_function`, and creates its sub-estimators in `__init__`."""

    storage_keys = {"encoder": "encoder", "means_": "means"}

    def __init__(self, factors=(), seed=0):
        super().__init__(factors, seed)
        self.encoder = Encoder(factors)

    def fit(self, X, y, sample_weight=None, X_reference=None):
        X = self.encoder.fit_transform(X)
        self.means_ = np.array([X[y == label].mean(axis=0) for label in (0, 1)])
        return self

    def decision_function(self, X):
        return self.encoder.transform(X) @ (self.means_[1] - self.means_[0])


def test_third_party_estimator_maps_and_is_restored(study, tmp_path):
    model = map_study(study, tmp_path, Bayes(), quick=True).model
    restored = Bayes().set_params(factors=model.factors)
    base.set_fitted_state(restored, base.get_fitted_state(model.estimator))
    rows = np.random.default_rng(0).integers(3, size=(20, len(model.factors))).astype("f4")
    np.testing.assert_array_equal(restored.decision_function(rows), model.estimator.decision_function(rows))
    assert restored.decision_function(rows).std() > 0
