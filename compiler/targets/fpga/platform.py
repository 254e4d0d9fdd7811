"""The board and the models that a target describes."""

from accc.runtime.errors import Error, suggestion
from accc.scheduling.fpga.board import RESOURCES, Board
from accc.scheduling.fpga.model import PRIORS, Model
from accc.targets import Target, load_target
from accc.targets.fpga.settings import BOARDS, INHERITED, FpgaSettings


def board_of(target: Target[FpgaSettings]) -> Board:
    name = target.settings.board
    if target.name in BOARDS and target.name != name:
        raise Error(f"the target {target.name!r} is a board itself; use --target {name}")
    base, own = load_target(name).settings.of_board(), target.settings.of_board()
    keys = {key: base[key] if value == INHERITED else value for key, value in own.items()}
    for resource in RESOURCES:
        if keys[f"reserved_{resource}"] > keys[resource]:
            raise Error(
                f"reserved_{resource} is {keys[f'reserved_{resource}']:,}, but the board has only "
                f"{keys[resource]:,} {resource}"
            )
    banks = keys.pop("ddr_banks")
    ddr = {
        "ddr_bytes": banks * keys.pop("ddr_bank_size"),
        "ddr_bytes_per_second": banks * keys.pop("ddr_bank_mb_s") * 1e6,
    }
    return Board(name if target.name == "fpga" else target.name, **keys, **ddr)


def model_of(target: Target[FpgaSettings]) -> Model:
    changes = target.settings.constants
    for name in changes:
        if name not in PRIORS:
            raise Error(f"the FPGA models have no constant {name!r}; {suggestion(name, PRIORS)}")
    return Model.shipped().changed({name: float(value) for name, value in changes.items()})
