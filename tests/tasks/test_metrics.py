import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from seqeval.metrics import f1_score
from sklearn import metrics

from mcbert_ray.tasks.metrics import TaskEvaluator
from mcbert_ray.tasks.question_answering import score_answer
from mcbert_ray.tasks.tagging import extract_entities

REFERENCE_METRICS = {
    "accuracy": metrics.accuracy_score,
    "f1": lambda *pair: metrics.f1_score(*pair, labels=[1], average="macro"),
    "macro_f1": lambda *pair: metrics.f1_score(*pair, average="macro"),
    "matthews": metrics.matthews_corrcoef,
}


@pytest.mark.parametrize("metric", REFERENCE_METRICS)
@pytest.mark.parametrize("class_names", ["ab", "abcd", "abcdefghijklmnopqrstuvwxyz"])
def test_class_metric_matches_scikit_learn_for_each_epoch_and_resample(metric, class_names):
    generator = np.random.default_rng(0)
    labels = generator.integers(len(class_names), size=200)
    epoch_predictions = np.where(
        generator.random((2, 200)) < 0.6, labels, generator.integers(len(class_names), size=(2, 200))
    )
    epoch_predictions = np.vstack([epoch_predictions, np.zeros(200)]).astype(np.uint8)
    weights = generator.poisson(1, (2, 200))
    evaluator, reference_metric = (
        TaskEvaluator("classification", (metric,), labels, tuple(class_names)),
        REFERENCE_METRICS[metric],
    )

    assert evaluator.compute_score(epoch_predictions) == pytest.approx(
        [100 * reference_metric(labels, predictions) for predictions in epoch_predictions]
    )
    expected_scores = [
        [
            100 * reference_metric(labels.repeat(repeat_counts), predictions.repeat(repeat_counts))
            for repeat_counts in weights
        ]
        for predictions in epoch_predictions
    ]
    assert evaluator.compute_score(epoch_predictions, weights) == pytest.approx(np.array(expected_scores))


def test_correlations_with_ties_match_scipy():
    generator = np.random.default_rng(0)
    labels = generator.integers(0, 26, 300) / 5
    predictions = (labels + generator.normal(size=300)).round(1).astype(np.float32)
    scores = TaskEvaluator("regression", ("pearson", "spearman"), labels).compute_metric_scores(predictions)
    assert scores["pearson"] == pytest.approx(100 * stats.pearsonr(labels, predictions)[0])
    assert scores["spearman"] == pytest.approx(100 * stats.spearmanr(labels, predictions)[0])


def test_correlation_of_constant_predictions_is_zero():
    evaluator = TaskEvaluator("regression", ("pearson", "spearman"), np.arange(7.0))
    assert evaluator.compute_score(np.full(7, 0.1, np.float32)) == 0


def test_groups_of_unequal_size_have_equal_weight():
    evaluator = TaskEvaluator(
        "classification", ("accuracy",), np.zeros(6), ("a", "b"), groups={"m": 2, "mm": 4}
    )
    assert evaluator.compute_score(np.array([0, 0, 0, 1, 1, 1])) == (100 + 25) / 2
    assert TaskEvaluator.from_record(evaluator.to_record()).compute_score(np.array([1, 1, 0, 0, 0, 0])) == 50


TAG_STRATEGY = st.sampled_from(
    ["O", *(f"{prefix}-{entity_type}" for prefix in "BIES" for entity_type in ("PER", "LOC"))]
)


@pytest.mark.filterwarnings("ignore:.*ill-defined")
@given(
    st.lists(st.lists(st.tuples(TAG_STRATEGY, TAG_STRATEGY), min_size=1, max_size=8), min_size=1, max_size=5)
)
def test_entity_f1_matches_seqeval(sentences):
    true_tags = [[tag for tag, _ in sentence] for sentence in sentences]
    predicted_tags = [[tag for _, tag in sentence] for sentence in sentences]
    true_entities = [extract_entities(tags) for tags in true_tags]
    entity_counts = [
        (len(true_set & predicted_set), len(predicted_set))
        for true_set, predicted_set in zip(true_entities, map(extract_entities, predicted_tags), strict=True)
    ]
    evaluator = TaskEvaluator("tagging", ("entity_f1",), np.array([*map(len, true_entities)]))
    assert evaluator.compute_score(np.array(entity_counts, np.uint16)) == pytest.approx(
        100 * f1_score(true_tags, predicted_tags)
    )


@pytest.mark.parametrize(
    ("answer", "references", "expected_scores"),
    [
        ("The  Eiffel Tower!", ["eiffel tower"], (1, 1)),
        ("tower of London", ["London", "the old tower of London"], (0, 6 / 7)),
        ("very very old", ["very old"], (0, 4 / 5)),
        ("theatre", ["atre"], (0, 0)),
        ("well-known", ["wellknown"], (1, 1)),
        ("", ["Paris"], (0, 0)),
        ("", [], (1, 1)),
        ("Paris", [], (0, 0)),
    ],
)
def test_score_answer_follows_squad_normalization(answer, references, expected_scores):
    assert score_answer(answer, references) == pytest.approx(expected_scores)
