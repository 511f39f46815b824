"""What `certify` and a harness say to each other. A harness imports nothing else of `certify`."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certify.config.schema import Config, Dtype, Placement, Role, Sampling, Side, Stack
from certify.errors import UsageError
from certify.inputs.checkpoint import has_tokenizer, weight_files

__all__ = [
    "Activity",
    "Capabilities",
    "Completion",
    "Config",
    "Dtype",
    "Harness",
    "Job",
    "Launch",
    "Model",
    "Outcome",
    "Progress",
    "Prompt",
    "Request",
    "Sampling",
    "Schedule",
    "Setup",
    "SideFacts",
    "UsageError",
]

# Plain text, a chat of {"role", "content"} turns, or token ids.
Prompt = str | list[dict[str, str]] | list[int]
# Told how many more tokens are done. Any call, with 0 too, restarts the time-out.
Progress = Callable[[int], None]


@dataclass(frozen=True)
class Model:
    name: str
    config: dict[str, Any]  # Hugging Face's config.json, cut to `model.layers`.
    folder: Path | None  # The checkpoint and the tokenizer. A preset has none.
    synthetic_seed: int | None  # None reads the weights from `folder`.

    @property
    def has_tokenizer(self) -> bool:
        return has_tokenizer(self.folder)

    @property
    def weight_files(self) -> list[Path]:
        """The files that the weights digest covers. Synthetic weights have none."""
        return weight_files(self.folder) if self.folder and self.synthetic_seed is None else []


@dataclass(frozen=True)
class Setup:
    config: Config
    role: Role
    model: Model

    @property
    def side(self) -> Side:
        return self.config.side(self.role)


@dataclass(frozen=True)
class Request:
    """A request yields exactly `new_tokens` tokens: end-of-sequence does not stop it."""

    id: int  # With the seed and the position, keys the sampling noise.
    prompt: tuple[int, ...]
    new_tokens: int
    forced: tuple[int, ...] | None = None  # The tokens to decode or score, instead of sampling.

    @property
    def positions(self) -> range:
        """Where the new tokens stand in the sequence."""
        return range(len(self.prompt), len(self.prompt) + self.new_tokens)

    @property
    def sequence(self) -> tuple[int, ...]:
        assert self.forced is not None
        return self.prompt + self.forced


@dataclass(frozen=True)
class Schedule:
    """How the engine is to batch. It must not change a bit of any result."""

    batch_size: int  # The most requests in one forward pass.
    gradients: bool = False  # Scoring records the autograd graph, as a training step does.


@dataclass(frozen=True)
class Job:
    requests: Sequence[Request]
    sampling: Sampling
    schedule: Schedule
    control: bool = False  # Scoring plants a difference inside the forward pass.

    @property
    def tokens(self) -> int:
        return sum(request.new_tokens for request in self.requests)

    def batches(self) -> list[Sequence[Request]]:
        size = self.schedule.batch_size
        return [self.requests[start : start + size] for start in range(0, len(self.requests), size)]


@dataclass(frozen=True)
class Completion:
    """One request's results, with an entry for each new token."""

    tokens: NDArray[np.int64]
    logprobs: NDArray[np.float32]
    processed: NDArray[np.float32]  # After temperature and truncation.
    digests: NDArray[np.int64]  # Of the float32 logits row that the token was drawn from.


@dataclass(frozen=True)
class Launch:
    """One forward pass, as observed inside the engine."""

    requests: int
    rows: int
    decode: bool = False  # Some request read keys from the cache for a single new token.
    training: bool = False  # The model was in training mode.
    gradients: bool = False


@dataclass
class Activity:
    """What the engine did during a job, as opposed to what it was asked to do."""

    launches: list[Launch] = field(default_factory=list)
    events: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Outcome:
    completions: list[Completion]  # In the order of the job's requests.
    activity: Activity


@dataclass(frozen=True)
class Capabilities:
    """A setting beyond these exits 2, and a scenario beyond them is listed as not covered."""

    stacks: tuple[Stack, ...]
    roles: tuple[Role, ...] = ("generation", "training")
    dtypes: tuple[Dtype, ...] = ("bf16",)
    placements: tuple[Placement, ...] = ("dedicated",)
    parallelism: tuple[str, ...] = ()  # The keys of `layout` that may leave their defaults.
    features: frozenset[str] = frozenset()  # What scenarios may ask for, e.g. "batching".
    forcing: bool = True  # Whether decoding can be made to follow `Request.forced`.
    recipes: bool = False
    router_replay: bool = False
    updates: bool = False


@dataclass(frozen=True)
class SideFacts:
    """What one side ran on, and what its kernels did. It goes into the report as it is."""

    device: str  # "cpu" or "cuda".
    device_name: str
    versions: dict[str, str]
    substitutions: list[str] = field(default_factory=list)
    kernel_sources: dict[str, str] = field(default_factory=dict)  # Name to SHA-256.
    # Every operator that this side should have called has an entry, even if it is 0.
    kernel_calls: dict[str, int] = field(default_factory=dict)
    uncovered_reductions: list[str] = field(default_factory=list)


class Harness(ABC):
    """One side of a run. It lives in a worker process, so it may patch PyTorch freely."""

    capabilities: Capabilities

    def __init__(self, setup: Setup, progress: Progress) -> None:
        """Raise `UsageError` for anything that this engine cannot run. Load nothing yet."""
        self.setup = setup
        self.progress = progress

    @abstractmethod
    def load(self) -> None:
        """Build the model and give it its weights."""

    @abstractmethod
    def generate(self, job: Job) -> Outcome:
        """Decode token by token from the engine's cache."""

    @abstractmethod
    def score(self, job: Job) -> Outcome:
        """Run the trainer's teacher-forced forward pass over each request's forced tokens."""

    @abstractmethod
    def facts(self) -> SideFacts:
        """Describe everything that ran since `load`."""
