"""The Verilog of a design. Amaranth is imported only when that is not in the cache."""

from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from accc.runtime.cache import cached
from accc.runtime.errors import UnavailableError
from accc.runtime.npu.hardware import SUM_LATENCY
from accc.runtime.npu.isa import design as designs
from accc.runtime.npu.isa import encoding
from accc.runtime.npu.isa.design import Design

MODULE, HARNESS = "accc_chip", "harness"


def generate(design: Design, module: str = MODULE) -> str:
    """Of the chip, or of the `HARNESS` around it."""
    if not find_spec("amaranth"):
        raise UnavailableError(
            "the chip's generator needs Amaranth; install accc with its extra, as in "
            "`pip install '.[rtl]'`"
        )

    def make() -> bytes:
        from accc.runtime.chip.hdl.export import exported
        from accc.runtime.chip.hdl.harness import Harness
        from accc.runtime.chip.hdl.top import Chip, interface

        top = Chip(design) if module == MODULE else Harness(interface(design), MODULE)
        return exported(top, module).encode()

    sources = [*Path(__file__).with_name("hdl").glob("*.py"), Path(__file__)]
    sources += [Path(x.__file__ or "") for x in (designs, encoding)]
    texts = [source.read_text() for source in sorted(sources)]
    key = repr([version("amaranth"), module, design, SUM_LATENCY, texts])
    return cached("verilog", key, make).decode()
