"""Migrates IR that release 0.1.0 emitted, in which some properties were untyped attributes."""

from xdsl.dialects.builtin import ModuleOp

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.accel.calls import CallOp
from accc.dialects.attributes import IntAttr, IntsAttr
from accc.dialects.syntax import require

_OF_NESTS = {"accc.resident": "blocks_per_sm", "accc.lanes": "lanes"}
_PLACEMENT = "accc.placement"


def upgrade(module: ModuleOp) -> None:
    for op in module.walk():
        if isinstance(op, lt.NestOp):
            for old in _OF_NESTS.keys() & op.attributes.keys():
                op.properties[_OF_NESTS[old]] = _typed(program.note(op, old), old)
                del op.attributes[old]
        elif isinstance(op, CallOp) and (given := program.note(op, _PLACEMENT)):
            require(isinstance(given, dict), f"{_PLACEMENT} must be a dictionary")
            op.properties.update({key: _typed(x, key) for key, x in given.items() if x != []})
            del op.attributes[_PLACEMENT]


def _typed(value: object, name: str) -> IntAttr | IntsAttr:
    if isinstance(value, list) and all(isinstance(x, int) for x in value):
        return IntsAttr(tuple(value))
    require(isinstance(value, int), f"{name} must be a whole number, or a list of them")
    assert isinstance(value, int)
    return IntAttr(value)
