"""The picture of a run: its learning curve, and the ratio of each part."""

import io
import warnings
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from accc.runtime.errors import printable
from accc.runtime.formats import Array
from accc.tools.prune.space import Part


def plot(rewards: Sequence[float], uniform: float, parts: Sequence[Part], counts: Array) -> bytes:
    """A PNG. `uniform` is the baseline's reward."""
    figure = Figure(figsize=(float(np.clip(0.22 * len(parts), 8, 40)), 8), layout="constrained")
    curve, bars = figure.subplots(2)
    episodes = np.arange(1, len(rewards) + 1)
    curve.plot(episodes, rewards, ".", color="0.6", label="episode")
    curve.step(episodes, np.maximum.accumulate(rewards), where="post", label="best so far")
    curve.axhline(uniform, color="C3", linestyle="--", label="uniform")
    curve.set(title="Learning curve", xlabel="Episode", ylabel="Reward")
    curve.xaxis.set_major_locator(MaxNLocator(integer=True))
    curve.legend()
    ratios = counts / [part.size for part in parts]
    coupled = np.array([part.coupled for part in parts])
    for chosen, label in ((~coupled, "one layer"), (coupled, "residual stream")):
        if chosen.any():
            bars.bar(np.flatnonzero(chosen), ratios[chosen], label=label)
    names = [printable(part.name)[-32:] for part in parts]
    bars.set_xticks(range(len(parts)), names, rotation=90, fontsize=8, parse_math=False)
    bars.set(title="Ratio of each layer", ylabel="Share kept", ylim=(0, 1.15))
    if coupled.any():
        bars.legend(loc="upper left", ncols=2, frameon=False)
    image = io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of missing glyphs
        figure.savefig(image, format="png", dpi=100)
    return image.getvalue()
