"""GPUs and CPUs, through OpenCL."""

import logging
from dataclasses import asdict, replace
from functools import partial

from xdsl.passes import ModulePass

from accc.backends.backend import Backend, Options, Pipeline, narrowing_of
from accc.backends.opencl.emit import emit
from accc.passes.looptree.assign_layouts import AssignLayoutsPass
from accc.passes.looptree.configure import Tunable
from accc.passes.looptree.nn_to_looptree import NnToLooptreePass
from accc.passes.looptree.widen_weights import WidenWeightsPass
from accc.passes.nn.attention.decoding import ExpandDecodingPass
from accc.passes.nn.attention.recognise import RecogniseAttentionPass
from accc.passes.nn.decompose import DecomposePass
from accc.passes.nn.fuse import FusePass
from accc.passes.nn.index_slices import IndexSlicesPass
from accc.passes.nn.quantize.fold import FoldQuantisationPass
from accc.passes.nn.quantize.only_products import QuantizeProductsPass
from accc.passes.nn.split_sums import SplitSumsPass
from accc.passes.opencl.attention import LEAST_QUERIES
from accc.passes.opencl.tile_opencl import TileOpenclPass
from accc.runtime.errors import Error, UnavailableError
from accc.runtime.opencl.device import find_device, kind_of
from accc.targets import Target
from accc.targets.opencl.device import TYPICAL, VECTOR_WIDTHS, Device
from accc.targets.opencl.settings import OpenclSettings
from accc.targets.resources import Level, Resources

_log = logging.getLogger("accc")

_RESOURCES = Resources(
    (Level("registers"), Level("shared")), ("sequential", "unrolled", "grid", "thread"), masks=True
)


def pipeline(target: Target[OpenclSettings], options: Options) -> Pipeline:
    name, device = _device(target.settings.device, required=options.tune is not None)
    device = replace(device, max_threads=min(device.max_threads, target.settings.max_threads))
    tile = TileOpenclPass(**asdict(device))
    rounding = narrowing = narrowing_of(target.settings, options)
    quantising: list[ModulePass] = []
    if target.settings.precision == "int8":
        if narrowing:
            raise Error("narrow weights meet float activations; use precision=float32, not int8")
        rounding = quantising = [QuantizeProductsPass("int8", options.data, "float32")]
    stages: dict[str, list[ModulePass]] = {
        "fused": [
            RecogniseAttentionPass(),
            ExpandDecodingPass(LEAST_QUERIES),
            DecomposePass(keep=("attention", "dequantize")),
            *narrowing,
            SplitSumsPass(),
            IndexSlicesPass(),
            FusePass(),
            FoldQuantisationPass(),
            *quantising,
        ],
        "untiled": [NnToLooptreePass(), AssignLayoutsPass()],
        "looptree": [tile, WidenWeightsPass()],
    }
    tuning = Tunable(f"OpenCL {name}", tile.task_of, {"method": "plain"}, compiled_at_run=True)
    emitter = partial(emit, kind=device.kind)
    return Pipeline(
        stages,
        emitter,
        device.kind,
        _RESOURCES,
        tuning=tuning,
        rounding=next(iter(rounding), None),
    )


def _device(wanted: str, required: bool) -> tuple[str, Device]:
    """The name and properties of the device, or of a typical one if a kind is all that is asked."""
    try:
        found = find_device(wanted)
    except UnavailableError as error:
        kind = "gpu" if wanted == "auto" else wanted
        if required or kind not in TYPICAL:
            raise
        _log.info("compiling for a typical %s, since %s", kind.upper(), error)
        return f"typical {kind}", TYPICAL[kind]
    kind, native = kind_of(found), max(found.native_vector_width_float, 4)
    lanes = max(x for x in VECTOR_WIDTHS if x <= native) if kind == "cpu" else 1
    limits = min(found.max_work_group_size, found.max_work_item_sizes[0]), found.local_mem_size
    return found.name.strip(), Device(kind, found.max_compute_units, lanes, *limits)


BACKEND = Backend(OpenclSettings, pipeline, lambda settings, timed: 8, fills_machine=True)
