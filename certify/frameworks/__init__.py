"""RL frameworks: their recipes as configs, and their dumps as batches."""

from certify.frameworks.base import Framework
from certify.frameworks.nemo_rl import NemoRL
from certify.frameworks.slime import Slime

# A file goes to the first that takes it.
FRAMEWORKS: dict[str, Framework] = {"nemo-rl": NemoRL(), "slime": Slime()}


def reader(start: bytes) -> Framework:
    return next(it for it in FRAMEWORKS.values() if it.opens(start))
