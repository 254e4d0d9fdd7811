import numpy as np
import pytest

import accc
from accc.tools.metrics import summarise, tally


def figures(ours, theirs, labels=None):
    arrays = [np.asarray(x, np.float32) for x in (ours, theirs)]
    return summarise(tally(arrays[:1], arrays[1:], None if labels is None else np.asarray(labels)))


def test_top_1_and_top_5_with_wilson_intervals():
    theirs = np.tile(np.arange(10.0), (100, 1))
    ours = theirs.copy()
    ours[:10, 0], ours[10:20, 9] = 99, -1
    result = figures(ours, theirs, np.full(100, 9))
    assert (result["accuracy"], result["top5_accuracy"], result["reference_accuracy"]) == (
        0.8,
        0.9,
        1,
    )
    assert (result["accuracy_low"], result["accuracy_high"]) == pytest.approx(
        (0.7112, 0.8666), abs=1e-4
    )
    assert result["reference_accuracy_low"] == pytest.approx(0.9630, abs=1e-4)
    assert (result["agreement"], result["accuracy_change"]) == (0.8, -0.2)
    assert "perplexity" not in result


def test_ties_and_nan_earn_nothing():
    labels, theirs = np.arange(10), np.eye(10)
    flat = figures(np.zeros((10, 10)), theirs, labels)
    assert (flat["accuracy"], flat["top5_accuracy"]) == (0.1, 0.5)
    broken = figures(np.full((10, 10), np.nan), theirs, labels)
    assert (broken["accuracy"], broken["relative_error"]) == (0, np.inf)


@pytest.mark.parametrize("form", [np.log, np.asarray])
def test_perplexity_of_logits_or_probabilities_leaves_out_negative_labels(form):
    theirs = form(np.tile([0.5, 0.25, 0.125, 0.125], (2, 3, 1)))
    result = figures(form(np.full((2, 3, 4), 0.25)), theirs, [[0, 1, -100], [2, -1, -1]])
    assert (result["perplexity"], result["reference_perplexity"]) == pytest.approx((4, 4))
    assert figures(theirs, theirs, [[0, 0, 0], [0, 0, -1]])["perplexity"] == pytest.approx(2)


def test_other_layouts_of_labels():
    scores = np.random.default_rng(0).normal(size=(6, 5, 2, 3))
    assert figures(scores, scores, scores.argmax(1))["accuracy"] == 1
    pooled = scores[:, :, :1, :1]
    classes = pooled.argmax(1).ravel()
    for labels in (classes[:, None], classes.astype(float), np.eye(5)[classes]):
        assert figures(pooled, pooled, labels)["accuracy"] == 1


def test_without_labels_there_is_only_the_error():
    result = figures([[3, 4.5], [6, 9]], [[3, 4], [6, 8]])
    assert result["relative_error"] == pytest.approx(0.1)
    assert "accuracy" not in result


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 3], "reach 3, but the model scores 3 classes"),
        ([0.5, 1], "not class numbers"),
        (["cat", "dog"], "not class numbers"),
        ([[0, 1], [1, 1]], "not class numbers"),
        ([-1, -1], "every label is negative"),
    ],
)
def test_unsuitable_labels_are_refused(labels, message):
    with pytest.raises(accc.Error, match=message):
        figures(np.ones((2, 3)), np.ones((2, 3)), labels)
