"""accel-encode-calls"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import nn, program
from accc.dialects.accel.calls import CallOp, DecodeOp, EncodeOp, WindowsOp
from accc.dialects.attributes import NumberAttr, shape_of, tensor_type
from accc.dialects.weights import Weights, weights_of
from accc.passes.nn.calibration import calibrate, recorded
from accc.runtime.formats import parse_number
from accc.runtime.numbers.spec import Spec
from accc.runtime.offload.operations import holder
from accc.targets.offload import accelerators


@dataclass(frozen=True)
class EncodeCallsPass(ModulePass):
    """Give each call its number formats, and convert its operands and its result on the host.

    Scales come from the data file `calibration`, or else from seeded inputs. Weights are converted
    now. Data is converted before it is rearranged, and not at all between calls that agree.
    """

    name = "accel-encode-calls"
    target: str = ""
    code: tuple[str, ...] = ()
    calibration: str = ""

    @accelerators.blaming_users()
    def apply(self, ctx: Context, op: ModuleOp) -> None:
        found = accelerators.load(accelerators.target_of(op, self.target, self.code))
        block, weights = program.main_block(op), weights_of(ctx, op)
        calls = [x for x in block.ops if isinstance(x, CallOp) and x.numbers is None]
        if (chosen := recorded(op, "formats")) is None:
            names = (accelerators.mapping_of(call, found)[0] for call in calls)
            scaled = any(found[name].calibrated for name in names)
            seen = calibrate(op, weights, self.calibration or None) if scaled else {}
            chosen = [accelerators.numbers_of(call, found, weights, seen) for call in calls]
            program.extend_note(op, program.CALIBRATION, formats=chosen)
        elif list(map(len, chosen)) != [len(call.inputs) + 1 for call in calls]:
            raise PassFailedException(f"the formats of {len(chosen)} calls do not fit these calls")
        encoder = _Encoder(weights)
        for call, numbers in zip(calls, chosen, strict=True):
            pairs = zip(call.inputs, numbers[:-1], strict=True)
            operands = [encoder.codes(x, number, call) for x, number in pairs]
            spelled = program.to_attribute(numbers)
            new = call.rebuilt(operands, holder(numbers[-1]), None, numbers=spelled)
            decode = DecodeOp.make([call.result.type], input=new.result, number=numbers[-1])
            Rewriter.replace_op(call, [new, decode])
        program.erase_unused(block)


class _Encoder:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._made: dict[tuple[SSAValue, str], SSAValue] = {}

    def codes(self, x: SSAValue, number: str, user: CallOp) -> SSAValue:
        if (x, number) not in self._made:
            self._made[x, number] = self._convert(x, number, user)
        return self._made[x, number]

    def _convert(self, x: SSAValue, number: str, user: CallOp) -> SSAValue:
        source, codes = x.owner, holder(number)
        new: nn.WeightOp | nn.TensorOp
        if isinstance(source, DecodeOp) and source.number.data == number:
            return source.input
        if (constant := self._weights.constant(x)) is not None:
            encoded = Spec.parse(number).format().encode(constant)
            new = self._weights.add(encoded.astype(codes))
        elif isinstance(source, WindowsOp | nn.ReshapeOp | nn.TransposeOp | nn.SliceOp):
            new = source.rebuilt([self.codes(source.input, number, user)], codes, None)
        elif isinstance(source, nn.PadOp) and parse_number(source.fill.data) == 0:
            operands = [self.codes(source.input, number, user)]
            new = source.rebuilt(operands, codes, None, fill=NumberAttr("0"))
        else:
            new = EncodeOp.make([tensor_type(shape_of(x), codes)], input=x, number=number)
        Rewriter.insert_op(new, InsertPoint.before(user))
        return new.result
