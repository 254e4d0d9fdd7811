"""Runs on disk: a folder for each, which grows by a line with every episode."""

import hashlib
import json
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from accc.runtime.errors import Error
from accc.runtime.files import write_atomically
from accc.runtime.formats import Array
from accc.tools.prune.history import Record
from accc.tools.prune.search import Episode
from accc.tools.prune.sensitivity import RATIOS, Sensitivity
from accc.tools.prune.states import FEATURES, View

FORMAT_VERSION = 2
HEADER, EPISODES, AGENT = "run.json", "episodes.jsonl", "agent.safetensors"

_log = logging.getLogger("accc")
_DAMAGE = (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError)


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def runs_beside(model: Path) -> Path:
    return model.with_suffix(".runs")


def folder_for(model: Path, settings: Mapping[str, Any], layout: Sequence[tuple[str, int]]) -> Path:
    """Where the run with these settings is, or will be.

    If another version of accc found other groups in this model, its run is left as it is.
    """
    folder = runs_beside(model) / fingerprint(settings)
    with suppress(*_DAMAGE):
        header = json.loads((folder / HEADER).read_bytes())
        if list(zip(header["names"], header["sizes"], strict=True)) != list(layout):
            return runs_beside(model) / fingerprint([settings, layout])
    return folder


def _read_episodes(folder: Path, sizes: Sequence[int]) -> list[Episode]:
    """Up to the first line that is incomplete, as the last is after a crash."""
    episodes: list[Episode] = []
    path = folder / EPISODES
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            entry = json.loads(line)
            counts = tuple(int(count) for count in entry["counts"])
            fold = int(entry.get("fold", 0))
            episode = Episode(counts, float(entry["reward"]), float(entry["seconds"]), fold)
            fits = all(0 < count <= size for count, size in zip(counts, sizes, strict=True))
            if entry["episode"] != len(episodes) + 1 or not fits or not episode.reward <= 1:
                break
        except _DAMAGE:
            break
        episodes.append(episode)
    return episodes


def _line(number: int, episode: Episode) -> bytes:
    return (json.dumps({"episode": number, **asdict(episode)}) + "\n").encode()


class Run:
    """Opens the folder, and makes it if it is new. `episodes` are those that it held."""

    def __init__(self, folder: Path, view: View, settings: Mapping[str, Any]) -> None:
        self.folder, budget = folder, view.budget
        header = {
            "format_version": FORMAT_VERSION,
            "settings": settings,
            "names": [part.name for part in budget.parts],
            "sizes": budget.sizes.tolist(),
            "states": view.states.tolist(),
            "even": budget.even,
            "span": view.span,
            "curves": view.sensitivity.curves.tolist(),
        }
        self.episodes = _read_episodes(folder, budget.sizes.tolist())
        lines = [_line(*numbered) for numbered in enumerate(self.episodes, 1)]
        write_atomically(folder / EPISODES, b"".join(lines))
        write_atomically(folder / HEADER, json.dumps(header).encode())

    def append(self, episode: Episode) -> None:
        self.episodes.append(episode)
        try:
            with (self.folder / EPISODES).open("ab") as file:
                file.write(_line(len(self.episodes), episode))
        except OSError as error:
            raise Error(f"cannot write in {self.folder}: {error.strerror}") from error

    def save_agent(self, weights: Mapping[str, Array] | None) -> None:
        if weights:
            write_atomically(self.folder / AGENT, safetensors.numpy.save(dict(weights)))


def read_run(folder: Path) -> tuple[dict[str, Any], Record]:
    """A run's settings, and what can be learnt from it."""
    try:
        header = json.loads((folder / HEADER).read_bytes())
        if header["format_version"] != FORMAT_VERSION:
            raise Error(
                f"the run {folder} has format {header['format_version']!r}, and this accc reads "
                f"format {FORMAT_VERSION}; leave it out of --history"
            )
        sizes = header["sizes"]
        states = np.array(header["states"], float).reshape(len(sizes), FEATURES)
        episodes = _read_episodes(folder, sizes)
        ratios = np.array([x.counts for x in episodes]).reshape(-1, len(sizes)) / sizes
        actions = (ratios - header["even"]) / header["span"]
        weights = safetensors.numpy.load_file(folder / AGENT) if (folder / AGENT).exists() else None
        curves = np.array(header["curves"], float)
        sensitivity = Sensitivity(curves.reshape(len(sizes), len(RATIOS)), states, header["even"])
        layout = list(zip(header["names"], sizes, strict=True))
        choices = ratios, actions, [x.reward for x in episodes], [x.fold for x in episodes]
        record = Record(str(folder), states, layout, *choices, weights, sensitivity)
        record.check()
        return dict(header["settings"]), record
    except _DAMAGE as error:
        raise Error(f"the run {folder} is damaged ({error}); leave it out of --history") from error


def find_runs(place: Path) -> list[Path]:
    """`place` is a run, a folder with runs anywhere below it, or a model that was pruned."""
    folder = runs_beside(place) if place.is_file() else place
    if not folder.is_dir():
        raise Error(f"--history takes a pruned model or a folder of runs, and {folder} is missing")
    found = [Path(top) for top, _, files in os.walk(folder) if {HEADER, EPISODES} <= set(files)]
    if not found:
        _log.warning("%s holds no runs to learn from", place)
    return sorted(found)
