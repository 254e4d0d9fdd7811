"""Scores a pruned network against labels and against the dense network."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, log_softmax, logsumexp

from accc.runtime.data import Data
from accc.runtime.errors import Error
from accc.runtime.formats import Array
from accc.tools.prune.execution import feeds_of, fixed_batch, run
from accc.tools.prune.network import Network

# A trained classifier's answers hold at least this share of the information that they could, and
# its first logit usually leads the second by less than this.
_INFORMATIVE, _LEAD = 1 / 3, 20.0


@dataclass(frozen=True)
class Score:
    """`accuracy` needs labels, and `agreement`, the share of equal top classes, a classifier."""

    reward: float
    accuracy: float | None
    agreement: float | None
    relative_error: float


def _outputs(network: Network, names: list[str], samples: Data) -> list[Array]:
    feeds = feeds_of(network, samples)
    batches = list(run(network.part(names, feeds[0]), feeds))
    joined = [np.concatenate([np.atleast_1d(batch[name]) for batch in batches]) for name in names]
    filled = len(samples) + -len(samples) % (fixed_batch(network) or 1)
    return [(x[: len(samples)] if len(x) == filled else x).astype(np.float32) for x in joined]


def _margins(logits: Array, labels: Array) -> Array:
    """By how much the labelled class leads all others."""
    rows, others = np.arange(len(logits)), logits.copy()
    others[rows, labels] = -np.inf
    return np.asarray(logits[rows, labels] - others.max(axis=1))


def _level_discount(rows: Array) -> float:
    """The share of each row's mean to take off, so that it varies no more than other directions.

    A shift of all logits changes no answer, yet in some classifiers it is much of their variance.
    """
    level = rows.mean(axis=1, keepdims=True)
    others = float((rows - level).var(axis=0).mean()) / (rows.shape[1] - 1)
    return 1 - (others / float(level.var())) ** 0.5 if level.var() > others > 0 else 0.0


def _divergence(logits: Array, wanted: Array) -> float:
    """Kullback-Leibler, for the mean sample."""
    found, wanted = (log_softmax(x.astype(np.float64), axis=1) for x in (logits, wanted))
    return max(float((np.exp(wanted) * (wanted - found)).sum(axis=1).mean()), 0.0)


def _information(logits: Array) -> float:
    """The divergence of giving every sample the mean answer."""
    mean = logsumexp(log_softmax(logits.astype(np.float64), axis=1), axis=0, keepdims=True)
    return _divergence(mean, logits)


def _look_like_logits(rows: Array) -> bool:
    """Unlike coordinates or embeddings, whose softmax is flat, fixed or saturated."""
    lead = np.median(_margins(rows, rows.argmax(axis=1)))
    return bool(lead < _LEAD and _information(rows) > _INFORMATIVE * np.log(min(rows.shape)))


class Scorer:
    """The reward is smooth, since a count of right answers on few samples is mostly noise.

    It is the share of the dense outputs' variance that the pruned ones keep. Most of a classifier's
    variance is in classes that it rejects, so half of its reward goes by the likely ones: with
    labels the accuracy, in which a close call counts about half, and otherwise the divergence.
    Where there are no labels, `classifier` says whether the model is one; None is for a guess.
    """

    def __init__(
        self, dense: Network, samples: Data, origin: str, classifier: bool | None = None
    ) -> None:
        self.samples, self._network, self._origin = samples, dense, origin
        # A class index or a mask says too little about how near an answer is.
        values = dense.shell.graph.output
        floats = [v.name for v in values if v.type.tensor_type.elem_type in (1, 10, 11)]
        self.names = list(dict.fromkeys(x for x in floats if x not in dense.constants))
        if not self.names:
            raise Error("the model has no floating-point output to score; export its logits")
        self._dense = _outputs(dense, self.names, samples)
        if not all(np.isfinite(x).all() for x in self._dense):
            raise Error(f"the model gives NaN or infinity on {origin}; check the data's scale")
        first = self._dense[0]
        self._has_rows = len(first) == len(samples) and sum(n > 1 for n in first.shape[1:]) == 1
        if classifier and not self._has_rows:
            raise Error(
                f"the output {self.names[0]!r} is not one row of class scores for each sample; "
                "leave out --classifier"
            )
        rows = first.reshape(len(first), -1)
        self.probabilities = bool(
            self._has_rows and rows.min() >= 0 and np.allclose(rows.sum(axis=1), 1, atol=1e-2)
        )
        if classifier is None:
            classifier = self._has_rows and (self.probabilities or _look_like_logits(rows))
        self.classifier = classifier or samples.labels is not None
        self.probabilities &= self.classifier
        self._discount = 0.0
        self._wanted = self._comparable(self._dense)
        if self._has_rows and self.classifier:
            self._discount = _level_discount(self._wanted[0])
            self._wanted = self._comparable(self._dense)
        self._labels = None if samples.labels is None else self._checked(samples.labels, origin)
        self.dense = self._score(self._dense)

    def on(self, samples: Data) -> "Scorer":
        """The same reward, on other samples of the same file."""
        return Scorer(self._network, samples, self._origin, self.classifier)

    def _checked(self, labels: Array, origin: str) -> Array:
        if not self._has_rows:
            raise Error(
                f"{origin} has labels, but the output {self.names[0]!r} is not one row of class "
                "scores for each sample; leave them out to score by agreement"
            )
        classes = self._wanted[0].shape[1]
        if labels.size != len(labels) or not np.isin(labels, np.arange(classes)).all():
            raise Error(
                f"the labels of {origin} must be one class from 0 to {classes - 1} a sample"
            )
        return labels.ravel().astype(np.int64)

    def _comparable(self, outputs: list[Array]) -> list[Array]:
        """With class scores as rows of logits."""
        if not self._has_rows:
            return outputs
        rows = outputs[0].reshape(len(outputs[0]), -1)
        if self.probabilities:
            rows = np.log(np.maximum(rows, 1e-12))
            rows -= rows.mean(axis=1, keepdims=True)
        return [rows - self._discount * rows.mean(axis=1, keepdims=True), *outputs[1:]]

    def __call__(self, network: Network) -> Score:
        return self._score(_outputs(network, self.names, self.samples))

    def _score(self, outputs: list[Array]) -> Score:
        if [x.shape for x in outputs] != [x.shape for x in self._dense]:
            raise Error(
                "the shapes of the model's outputs depend on its weights, so it has no score"
            )
        outputs = [np.nan_to_num(x, posinf=0, neginf=0).astype(np.float64) for x in outputs]
        found = self._comparable(outputs)
        lost = [
            ((x - y) ** 2).mean() / (y.var(axis=0).mean() or (y**2).mean() or 1.0)
            for x, y in zip(found, self._wanted, strict=True)
        ]
        reward, accuracy, agreement = 1 - float(np.mean(lost)), None, None
        if self._has_rows:
            classes, dense_classes = found[0].argmax(axis=1), self._wanted[0].argmax(axis=1)
            agreement = float((classes == dense_classes).mean())
            if self._labels is not None:
                accuracy = float((classes == self._labels).mean())
                close = np.median(_margins(self._wanted[0], dense_classes)) / 4 or 1.0
                reward = (
                    reward + float(expit(_margins(found[0], self._labels) / close).mean())
                ) / 2
            elif self.classifier:
                most = _information(self._wanted[0])
                share = _divergence(found[0], self._wanted[0]) / (most if most > 1e-12 else 1.0)
                reward = (reward + 1 - share) / 2
        difference = np.linalg.norm(outputs[0] - self._dense[0])
        error = float(difference / (np.linalg.norm(self._dense[0]) or 1.0))
        return Score(reward, accuracy, agreement, error)
