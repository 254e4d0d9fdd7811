"""Calibrates the weights of all the programs of a folder, which then round them alike."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from xdsl.utils.exceptions import PassFailedException

from accc.backends.backend import Options, pipeline_for
from accc.dialects import program
from accc.dialects.text import diagnostic
from accc.driver.source import Source
from accc.frontend.binding import Binding
from accc.passes.nn.calibration import MOST_SAMPLES
from accc.passes.nn.feeds import Feeds
from accc.runtime.errors import Error


def calibrate_once(
    opened: Callable[[Binding], Source], largest: Binding, data: str | os.PathLike[str]
) -> dict[object, Any]:
    """`Weights.calibrated` of the `largest` program, or of a decoder that takes whole sequences."""
    source = opened(largest)
    pipeline = pipeline_for(source.target, Options(data))
    if largest.capacity:
        feeds = Feeds(source.module, source.weights, data, MOST_SAMPLES)
        symbols = program.note(program.main_function(source.module), program.SYMBOLS) or {}
        tokens = min(feeds.sequence_length, largest.capacity)
        for symbol in filter(None, symbols.get(feeds.specs[0].name, [])[1:2]):
            dims = {**largest.dims, symbol: tokens}
            source = opened(replace(largest, dims=dims, capacity=max(tokens, 2)))
    try:
        pipeline.round(source.module, source.target, source.weights)
    except PassFailedException as error:
        raise Error(diagnostic(error)) from error
    return source.weights.calibrated
