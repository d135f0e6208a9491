import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import StandardScaler

from raysweep.targets.spec import TargetSpec
from raysweep.training.linear_probe import (
    FOLD_COUNT,
    PENALTIES,
    assign_folds,
    compute_squared_errors,
    cross_validate_probe,
    fit_probe,
    predict_outputs,
    refit_probe,
)

pytestmark = pytest.mark.usefixtures("single_thread")


def make_problem(problem_type, example_count=300, feature_count=20):
    generator = np.random.default_rng(0)
    latent = generator.normal(size=(example_count, feature_count))
    scores = latent[:, :3] + 0.5 * generator.normal(size=(example_count, 3))
    targets = {
        "classification": scores.argmax(1),
        "multilabel": (scores > 0.5).astype(np.uint8),
        "regression": 1e9 + 50 * scores[:, 0],
    }[problem_type]
    features = (latent + latent[:, :1]) * generator.uniform(1, 5, feature_count) + 10
    spec = TargetSpec(problem_type=problem_type, classes=() if problem_type == "regression" else ("a", "b", "c"))
    return spec.fit_statistics(targets), features.astype(np.float32), targets


@pytest.mark.parametrize("problem_type", ["classification", "multilabel", "regression"])
def test_the_probe_equals_scikit_learn_at_the_selected_penalty(problem_type):
    spec, features, targets = make_problem(problem_type)
    train = features[:200], targets[:200]
    weights, penalty = fit_probe(spec, train, (features[200:], targets[200:]))
    assert PENALTIES[-1] < penalty < PENALTIES[0]
    outputs = predict_outputs(spec, weights, features)
    assert predict_outputs(spec, refit_probe(spec, train, penalty), features) == pytest.approx(outputs)
    scaled = StandardScaler().fit(train[0]).transform(features).astype(float)
    if spec.is_regression:
        assert outputs == pytest.approx(Ridge(penalty / 2).fit(scaled[:200], train[1]).predict(scaled), abs=0.5)
    else:
        peer = LogisticRegression(C=1 / penalty, tol=1e-8)
        peer = OneVsRestClassifier(peer) if problem_type == "multilabel" else peer
        expected = peer.fit(scaled[:200], train[1]).predict_proba(scaled)
        assert spec.compute_probabilities(outputs) == pytest.approx(expected, abs=0.01)


def test_cross_validation_scores_noise_at_chance_although_it_is_separable():
    spec, features, targets = make_problem("classification", example_count=120, feature_count=200)
    noise = np.random.default_rng(1).normal(size=features.shape).astype(np.float32)
    noise_error, signal_error = (
        compute_squared_errors(spec, cross_validate_probe(spec, (values, targets)), targets).mean()
        for values in (noise, features[:, :3])
    )
    assert noise_error == pytest.approx(2 / 3, abs=0.05)
    assert signal_error < 0.45


def test_multilabel_folds_are_stratified_although_the_labels_repeat_with_the_fold_count():
    targets = np.tile(np.eye(FOLD_COUNT, dtype=np.uint8), (10, 1))
    spec = TargetSpec(problem_type="multilabel", classes=tuple(map(str, range(FOLD_COUNT)))).fit_statistics(targets)
    outputs = cross_validate_probe(spec, (targets.astype(np.float32), targets))
    assert (spec.predict_targets(outputs) == targets).all()


def test_folds_keep_groups_whole_and_spread_each_class():
    generator = np.random.default_rng(0)
    groups = generator.permutation(np.repeat(np.arange(24), np.tile([1, 2, 30], 8)))
    targets = groups % 3
    spec = TargetSpec(problem_type="classification", classes=("a", "b", "c"))
    folds = assign_folds(spec, targets, groups)
    assert len(set(zip(groups, folds, strict=True))) == 24
    assert [np.bincount(targets[folds == fold]).tolist() for fold in range(FOLD_COUNT)] == [[2, 4, 60]] * FOLD_COUNT


@pytest.mark.parametrize("problem_type", ["classification", "multilabel"])
def test_class_averaged_errors_give_a_rare_class_the_weight_of_a_frequent_one(problem_type):
    spec = TargetSpec(problem_type=problem_type, classes=("frequent", "rare", "absent"))
    labels = np.repeat([0, 1], [90, 10])
    targets = labels if problem_type == "classification" else np.eye(3, dtype=np.uint8)[labels]

    def compute_score(label, wrong_count, **options):
        outputs = 100 * np.eye(3)[labels] - 50
        outputs[np.flatnonzero(labels == label)[:wrong_count], label] = -150
        return compute_squared_errors(spec, outputs, targets, **options).mean()

    error = 1.5 if problem_type == "classification" else 1
    assert (compute_score(0, 9), compute_score(1, 1)) == pytest.approx((0.09 * error, 0.01 * error))
    for label, wrong_count in ((0, 9), (1, 1)):
        assert compute_score(label, wrong_count, is_class_averaged=True) == pytest.approx(0.05 * error)


def test_constant_features_and_a_missing_class_give_finite_outputs():
    spec, *_ = make_problem("classification")
    outputs = cross_validate_probe(spec, (np.ones((3, 4), np.float32), np.array([0, 1, 1])))
    assert np.isfinite(outputs).all()
