"""looptree-explore-fpga"""

from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import program
from accc.passes.fpga.network import Network
from accc.runtime.errors import Error
from accc.scheduling.fpga.explore import front, fullness
from accc.targets import Target, load_target
from accc.targets.fpga.hardware import EXPLORATION
from accc.targets.fpga.platform import board_of, model_of
from accc.targets.fpga.settings import FpgaSettings


@dataclass(frozen=True)
class ExploreFpgaPass(ModulePass):
    """Choose one systolic engine for all layers, and build every nest for it.

    The coarse model judges each design that fits, with the best of Shoehorn's tilings for each
    layer. The fine model decides among the fastest. `board` and `design` replace the settings of
    the module's target.
    """

    name = "looptree-explore-fpga"
    board: str | None = None
    design: str | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        described = program.from_attribute(op.attributes.get(program.TARGET))
        changes = {key: value for key, value in vars(self).items() if value is not None}
        try:
            ours = described and described.get("backend") == FpgaSettings.BACKEND
            target = Target.from_description(described, "the IR") if ours else load_target("fpga")
            target = target.changed(changes, self.name)
            board = board_of(target)
            network = Network(op, board, model_of(target))
            survey = network.survey(target.settings.design)
        except Error as error:
            raise PassFailedException(str(error)) from None
        judged = network.short_list(survey)
        # All are built before any is replaced, so that each still finds the tensors it reads.
        for old, new in network.build(judged[0]).items():
            Rewriter.replace_op(old, new)

        seconds = np.array([each.estimate.seconds for each in judged])
        full = np.array([fullness(each.estimate.used, board) for each in judged])
        points = [
            {
                "design": each.design.id,
                "nanoseconds": round(each.estimate.seconds * 1e9),
                "clock_khz": round(each.estimate.clock_mhz * 1e3),
                **{name: int(count) for name, count in each.estimate.used.items()},
            }
            for each in (judged[i] for i in front(seconds, full)[::-1])
        ]
        counts = {"considered": survey.considered, "fitting": len(survey.seconds)}
        summary = {"design": judged[0].design.id, **counts, "front": points}
        op.attributes[EXPLORATION] = program.to_attribute(summary)
