"""NeMo RL: how its recipes and its dumps are recognised."""

import re
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path

from certify.config.tree import Tree
from certify.core.resolved import Resolved
from certify.core.textfile import stream_lines
from certify.dumps.batch import Batch, named_step
from certify.dumps.compressed import unpacked
from certify.dumps.lines import MAX_LINE
from certify.frameworks.base import Dumps, Framework, Launch
from certify.frameworks.nemo_rl.dumps import GENERATION, TRAINING, read_nemo


class NemoDumps(Dumps):
    pattern, marker = "train_data_step*.jsonl", TRAINING.encode()

    def opens(self, start: bytes) -> bool:
        return not start.startswith(b"PK")

    def has_logprobs(self, file: BufferedReader) -> bool:
        if b"{" not in (content := unpacked(file)).peek()[:16]:
            return False
        _, line = next(stream_lines(content, MAX_LINE))
        return f'"{GENERATION}"' in line or f'"{TRAINING}"' in line

    def by_name(self, entries: list[Path], found: set[Path], folder: Path) -> set[Path]:
        named = {path for path in entries if path.match(self.pattern)}
        steps = {(path.parent, named_step(path)) for path in found | named}
        alike = (path for path in entries if re.match(r"train_data_step\d", path.name))
        return named | {path for path in alike if (path.parent, named_step(path)) not in steps}

    def read(self, file: BufferedReader, path: Path, step: int) -> Iterator[Batch]:
        return read_nemo(file, str(path), step)


class NemoRL(Framework):
    dumps = NemoDumps()

    def recognises(self, tree: Tree) -> bool:
        return "policy" in tree or "defaults" in tree

    def translate(self, launch: Launch) -> Resolved:
        from certify.frameworks.nemo_rl.translate import translate

        return translate(launch)
