"""What `certify` asks of an RL framework."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from io import BufferedReader
from pathlib import Path

from certify.config.tree import Places, Tree
from certify.core.resolved import Resolved
from certify.dumps.batch import Batch


class Framework(ABC):
    """Its dumps and, if it overrides `translate`, its recipes."""

    pattern: str  # Of its dumps' names.
    marker: bytes = b""  # With this near its start, a file that is not read is at least named.

    def translate(
        self, path: Path, tree: Tree, places: Places, overrides: Sequence[str]
    ) -> Resolved | None:
        """None unless the file is one of its recipes."""
        return None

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
    def read(self, file: BufferedReader, path: Path, step: int) -> Iterator[Batch]: ...
