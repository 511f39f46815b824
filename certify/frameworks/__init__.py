"""RL frameworks: their recipes as configs, and their dumps as batches."""

from certify.frameworks.base import Dumps, Framework
from certify.frameworks.nemo_rl import NemoRL
from certify.frameworks.slime import Slime
from certify.frameworks.trl import TRL
from certify.frameworks.verl import Verl

# A file goes to the first that takes it.
FRAMEWORKS: dict[str, Framework] = {
    "verl": Verl(),
    "nemo-rl": NemoRL(),
    "slime": Slime(),
    "trl": TRL(),
}


def dump_formats() -> list[Dumps]:
    return [it.dumps for it in FRAMEWORKS.values() if it.dumps]


def reader(start: bytes) -> Dumps:
    return next(it for it in dump_formats() if it.opens(start))
