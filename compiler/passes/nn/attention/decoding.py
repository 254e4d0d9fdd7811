"""nn-expand-decoding"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from accc.dialects.attributes import shape_of
from accc.dialects.nn import attention
from accc.dialects.weights import weights_of


@dataclass(frozen=True)
class ExpandDecodingPass(ModulePass):
    """Expand the attention of fewer than `queries` queries, whose scores are smaller than its keys.

    Keys and values that are joined from a cache and new tokens are multiplied part by part, so the
    cache is read once and never copied.
    """

    name = "nn-expand-decoding"
    queries: int = 8

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        attention.expand_all(
            op, weights_of(ctx, op), lambda x: shape_of(x.queries)[2] < self.queries
        )
