"""What `certify` asks of an RL framework."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path

from certify.config.tree import Places, Tree
from certify.core.resolved import Resolved
from certify.dumps.batch import Batch
from certify.dumps.slices import Slice


@dataclass(frozen=True)
class Launch:
    """A job's settings, as the user gives them."""

    path: Path | None
    tree: Tree  # Of that file.
    places: Places
    arguments: Sequence[str]  # Those of its launch script, which are part of the recipe.
    overrides: Sequence[str]  # Departures from it.


class Dumps(ABC):
    pattern: str  # Of their names.
    marker: bytes = b""  # With this near its start, a file that is not read is at least named.

    @abstractmethod
    def opens(self, start: bytes) -> bool:
        """Whether `read` is to take a file that starts so."""

    @abstractmethod
    def has_logprobs(self, file: BufferedReader) -> bool:
        """Whether any file names its dumps' keys. This loads nothing, and so needs no torch."""

    @abstractmethod
    def by_name(self, entries: list[Path], found: set[Path], folder: Path) -> set[Path]:
        """The entries that should be dumps too: reading them says what is wrong."""

    @abstractmethod
    def read(self, file: BufferedReader, path: Path, step: int) -> Iterator[Batch | Slice]: ...


class Framework(ABC):
    dumps: Dumps | None = None

    def recognises(self, tree: Tree) -> bool:
        """Whether a file is plainly one of its recipes."""
        return False

    @abstractmethod
    def translate(self, launch: Launch) -> Resolved: ...
