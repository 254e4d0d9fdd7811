"""Results go to standard output; progress and notes go to standard error."""

import json
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console, RenderableType
from rich.text import Text

from accc.runtime.errors import printable

# Where there is no terminal to animate, a step is named once it has taken this many seconds.
_LONG_STEP = 2.0


class _Notes(logging.Handler):
    """Says each thing once, though a model may be imported for several programs."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        kind = "warning" if record.levelno >= logging.WARNING else "note"
        if (line := f"accc: {kind}: {printable(record.getMessage())}") not in self._said:
            self._said.add(line)
            print(line, file=sys.stderr)


@contextmanager
def notes_on_stderr(logger: logging.Logger) -> Iterator[None]:
    handler, level = _Notes(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A function to call with the name of each step as it starts."""
    console = Console(stderr=True)
    if console.is_terminal:
        with console.status("") as status:
            yield lambda step: status.update(Text(step))
        return
    timers = [threading.Timer(0, print)]

    def announce(step: str) -> None:
        timers.pop().cancel()
        timers.append(
            threading.Timer(_LONG_STEP, print, [f"accc: {step}..."], {"file": sys.stderr})
        )
        timers[0].start()

    try:
        yield announce
    finally:
        timers[0].cancel()


def show(as_json: bool, data: Any, text: str | RenderableType) -> None:
    if as_json:
        print(json.dumps(data))
    elif isinstance(text, str):
        print("\n".join(map(printable, text.split("\n"))))
    else:
        Console(width=None if sys.stdout.isatty() else 160).print(text)
