"""What a back end tells the tuner about one kernel, and what is remembered of it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from accc.tuning.space import Config


@dataclass(frozen=True)
class Task:
    """A kernel with its legal configurations, and an analytical estimate of each one's seconds.

    Tasks of one `family` have the same parameters, and learn from each other; only parameters with
    a new meaning need a new family. `key` tells a task from every other of its family. `features`
    are positive sizes, by whose ratios similar tasks are found. Configurations hold integers and
    text. `unpromising` ones are legal too, but count only if a history has measured them.
    """

    family: str
    key: str
    features: Mapping[str, float]
    configs: Sequence[Config]
    estimates: Sequence[float]
    unpromising: Sequence[Config] = ()


@dataclass(frozen=True)
class Measurement:
    """`seconds` is None after a `failure`. `estimate` is what the model had expected."""

    config: Config
    seconds: float | None
    estimate: float
    failure: str = ""


@dataclass(frozen=True)
class Record:
    """The measurements of one task on one device."""

    device: str
    family: str
    key: str
    features: Mapping[str, float]
    measurements: list[Measurement] = field(default_factory=list)


def canonical(data: Mapping[str, object]) -> str:
    """The one text of a configuration, or of features."""
    return json.dumps(dict(data), sort_keys=True, separators=(",", ":"))
