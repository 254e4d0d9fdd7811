"""What local and remote workers have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NoReturn, TypeAlias, TypeVar

from accc.runtime.errors import Error

Task = TypeVar("Task")
Result = TypeVar("Result")
Paths: TypeAlias = Mapping[str, Path]


def refuse(reason: str) -> NoReturn:
    raise Error(reason)


class Workers(ABC):
    """`count` tasks can run at once."""

    count: int

    @abstractmethod
    def map(
        self,
        function: Callable[[Paths, Task], Result],
        tasks: Sequence[Task],
        files: Paths,
        lost: Callable[[str], Result] = refuse,
    ) -> Iterator[tuple[int, Result]]:
        """The position and the result of each task, as it finishes.

        `function` is defined at the top level of a module. It gets the `files`, or folders, under
        the paths that they have where it runs. What it raises is raised here. If a task kills its
        worker, `lost` makes its result from the reason.
        """
