"""slime: how its dumps are recognised. Its settings are all flags, so it has no file."""

import zipfile
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path

from certify.core.resolved import Resolved
from certify.core.textfile import MIB
from certify.dumps.batch import Batch
from certify.dumps.slices import Slice
from certify.frameworks.base import Dumps, Framework, Launch
from certify.frameworks.slime.dumps import read_slime


class SlimeDumps(Dumps):
    pattern = "*.pt"

    def opens(self, start: bytes) -> bool:
        return start.startswith(b"PK")

    def has_logprobs(self, file: BufferedReader) -> bool:
        with zipfile.ZipFile(file) as archive:
            name = next(it for it in archive.namelist() if it.endswith("/data.pkl"))
            with archive.open(name) as pickled:
                data = pickled.read(128 * MIB)
        return b"log_probs" in data and (b"format_version" in data or b"rollout_data" in data)

    def by_name(self, entries: list[Path], found: set[Path], folder: Path) -> set[Path]:
        """Checkpoints end in .pt too, so the name counts only beside such a dump, or no dump."""
        homes = {path.parent for path in found if path.suffix == ".pt"}
        if not any(path.parent == folder for path in found):
            homes.add(folder)
        return {path for path in entries if path.suffix == ".pt" and path.parent in homes}

    def read(self, file: BufferedReader, path: Path, step: int) -> Iterator[Batch | Slice]:
        return read_slime(path, step)


class Slime(Framework):
    dumps = SlimeDumps()

    def translate(self, launch: Launch) -> Resolved:
        from certify.frameworks.slime.translate import translate

        return translate(launch)
