"""Where `accc eval --diagnose` writes its formats file."""

from functools import partial
from itertools import count
from pathlib import Path

from accc.runtime.errors import Error
from accc.runtime.files import Output, is_signed, signed
from accc.targets.numerics import NodeFormats

_COMMAND = "accc eval --diagnose"


def _output(path: Path) -> Output:
    return Output(path, partial(is_signed, _COMMAND))


def destination(asked: Path | None, folder: Path) -> Path:
    """The file that was asked for, or else the first free name in the compiled folder."""
    if asked is None:
        names = (f"formats-{n}.toml" if n > 1 else "formats.toml" for n in count(1))
        return next(folder / name for name in names if _output(folder / name).is_free)
    _output(asked).check()
    if not asked.parent.is_dir():
        raise Error(f"cannot write {asked}: there is no folder {asked.parent}")
    return asked


def save(formats: NodeFormats, path: Path) -> None:
    _output(path).write(signed(_COMMAND, formats.to_toml().encode()))
