"""The passes that take a scratchpad accelerator's program from `nn` to fused ops in its formats."""

import os
from collections.abc import Sequence

from xdsl.passes import ModulePass

from accc.passes.nn.assign_formats import AssignFormatsPass
from accc.passes.nn.assign_host import AssignHostPass
from accc.passes.nn.attention.decoding import ExpandDecodingPass
from accc.passes.nn.attention.recognise import RecogniseAttentionPass
from accc.passes.nn.decompose import DecomposePass
from accc.passes.nn.fuse import FusePass
from accc.passes.nn.normalise_last import NormaliseLastPass
from accc.passes.nn.quantize.rewrite import QuantizePass
from accc.passes.nn.share_concatenations import ShareConcatenationsPass
from accc.runtime.errors import Error
from accc.runtime.formats import FLOATS
from accc.runtime.numbers.spec import Spec
from accc.targets.npu.settings import NpuSettings
from accc.targets.numerics import AUTO, NodeFormats, weights_entry

# The widest head fits this much, with one query and one key at a time.
_ATTENTION_BYTES = 16 << 10


def is_lossy(settings: NpuSettings) -> bool:
    exact = settings.format == "float32" and settings.accumulator in (AUTO, "float32")
    return not exact or bool(settings.formats) or settings.weights != AUTO


def is_in_floats(settings: NpuSettings) -> bool:
    return settings.format in FLOATS and not settings.formats


def _fuses_attention(settings: NpuSettings) -> bool:
    """An online softmax rescales its sums, so it needs floats. Integers run in lockstep,
    and so does all attention on several cores or levels."""
    floats = is_in_floats(settings) and settings.accumulator in (AUTO, "float32")
    able = (
        settings.tiling
        and settings.fusion
        and settings.cores == 1
        and not settings.hardware.needs_mapping
        and {"matmul", "reduce", "elementwise"} <= {*settings.ops}
    )
    roomy = (
        isinstance(settings.buffer, int)
        and settings.buffer >= _ATTENTION_BYTES + 16 * settings.bank
    )
    return floats and able and roomy


def host_pass(settings: NpuSettings) -> ModulePass:
    return AssignHostPass((*settings.ops, *["attention"] * _fuses_attention(settings)))


def float_passes(settings: NpuSettings, narrowing: Sequence[ModulePass] = ()) -> list[ModulePass]:
    """What comes before the formats are assigned. Integer formats round narrow weights anew."""
    attends = _fuses_attention(settings)
    passes: list[ModulePass] = [RecogniseAttentionPass(), ExpandDecodingPass()] if attends else []
    widens = is_in_floats(settings) and not settings.hardware.needs_mapping
    passes += [DecomposePass(("dequantize",) * widens + ("attention",) * attends)]
    if settings.format not in FLOATS:
        passes.append(NormaliseLastPass(_with_given_scales(settings)))
    passes += [*narrowing, *[ShareConcatenationsPass()] * settings.tiling]
    return [*passes, host_pass(settings), FusePass()]


def _with_given_scales(settings: NpuSettings) -> tuple[str, ...]:
    nodes = NodeFormats.from_entries(settings.formats).nodes.items()
    given = ((name, own["activations"]) for name, own in nodes if "activations" in own)
    return tuple(name for name, text in given if not Spec.parse(text).is_open)


def formats_pass(settings: NpuSettings, calibrate: str | os.PathLike[str] | None) -> ModulePass:
    format, accumulator = settings.format, settings.accumulator
    if is_in_floats(settings):
        if accumulator not in (AUTO, *FLOATS):
            raise Error(f"{format} cannot be summed in {accumulator}; add --set format=int8")
        accumulator = "float32" if accumulator == AUTO else accumulator
        return AssignFormatsPass(format, accumulator, convert_on_host=True)
    data = None if calibrate is None else os.fspath(calibrate)
    entries = *weights_entry(vars(settings)), *settings.formats
    return QuantizePass(format, accumulator, entries, data, settings.weight_block)
