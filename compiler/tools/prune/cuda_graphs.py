"""Runs a training step as a CUDA graph, since its kernels take less time than launching them."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

# Steps before the capture, in which the libraries choose their kernels and allocate.
_EAGER_STEPS = 2

Batch = Mapping[str, Tensor]


class Replayed:
    """Calls `step` with a rate and some batches, whose shapes never change. A CPU has no graph."""

    def __init__(self, step: Callable[..., None], device: torch.device) -> None:
        self._step, self._calls = step, 0
        self._rate, self._batches = torch.zeros((), device=device), list[Batch]()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, rate: float, batches: Sequence[Batch]) -> None:
        self._rate.fill_(rate)
        self._calls += 1
        if self._stream is None:
            self._step(self._rate, *batches)
        elif self._calls <= _EAGER_STEPS:
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                self._step(self._rate, *batches)
            torch.cuda.synchronize()
        else:
            if self._graph is None:
                self._graph, self._batches = torch.cuda.CUDAGraph(), list(batches)
                with torch.cuda.graph(self._graph, stream=self._stream):
                    self._step(self._rate, *batches)
            for captured, batch in zip(self._batches, batches, strict=True):
                for name, x in batch.items():
                    captured[name].copy_(x)
            self._graph.replay()
