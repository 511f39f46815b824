"""What `certify` and a harness say to each other."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from certify.core.checkpoint import has_tokenizer, weight_files
from certify.core.errors import UsageError
from certify.core.schema import Config, Dtype, Placement, Role, Sampling, Side, Stack, Work
from certify.core.spec import ModelSpec
from certify.families import read_spec, with_floats

__all__ = [
    "Activity",
    "Capabilities",
    "Completion",
    "Config",
    "Dtype",
    "Feature",
    "Fp8",
    "Harness",
    "Job",
    "Lap",
    "Launch",
    "Model",
    "OperatorErrors",
    "Outcome",
    "Progress",
    "Prompt",
    "Rank",
    "Request",
    "Routing",
    "Sampling",
    "Schedule",
    "Setup",
    "Shown",
    "SideFacts",
    "Transfer",
    "UsageError",
    "Work",
    "tie_size",
]

# Plain text, a chat of {"role", "content"} turns, or token ids.
Prompt = str | list[dict[str, str]] | list[int]
# Told how many more tokens are done. Any call, with 0 too, restarts the time-out.
Progress = Callable[[int], None]
# The experts that one request's tokens chose, ascending: [its positions but the last, layers, k].
# It is -1 where that is not known: a dense layer, another rank's layer, a cached prefix.
Routing = NDArray[np.int16]
# What a `Schedule` or a `Request` may ask of an engine.
Feature = Literal[
    "batching",
    "gradients",
    "left_padding",
    "packing",
    "arrivals",
    "chunked_prefill",
    "prefix_cache",
    "preemption",
    "graphs",
    "tied_routers",
    "stopping",
    "prompt_logprobs",
]


@dataclass(frozen=True)
class Fp8:
    """What a precision file asks of one side."""

    format: str  # "mxfp8" or "blockwise".
    # The modules that compute in it, by Megatron's paths, and what they store: it, or "bf16".
    modules: dict[str, str]
    # The file's patterns in order, each with what its modules store. None is BF16 throughout.
    matchers: list[tuple[str, str | None]]

    @property
    def stored(self) -> bool:
        return self.format in self.modules.values()


@dataclass(frozen=True)
class Stored:
    """How a checkpoint differs from the model that runs."""

    fp8_block: tuple[int, int] | None = None  # The rows and columns that share a scale.
    multimodal: str | None = None  # The `model_type` of the whole, whose text model this is.
    mxfp4: bool = False


@dataclass(frozen=True)
class Model:
    name: str
    config: dict[str, Any]  # Hugging Face's config.json, cut to `model.layers`.
    folder: Path | None  # The checkpoint and the tokenizer. A preset has none.
    synthetic_seed: int | None  # None reads the weights from `folder`.
    # For each side, the modules that compute in MXFP8, by Megatron's paths, and what they store.
    mxfp8: dict[Role, dict[str, str]] = field(default_factory=dict)
    fp8: dict[Role, Fp8] = field(default_factory=dict)  # In any format, for the sides that have it.
    stored: Stored = Stored()
    trusted: bool = False  # Code in `folder` may run.

    @cached_property
    def spec(self) -> ModelSpec:
        return read_spec(self.name, with_floats(self.config), self.runs_own_code)

    @property
    def runs_own_code(self) -> bool:
        classes = self.config.get("auto_map")
        return self.trusted and isinstance(classes, dict) and "AutoModelForCausalLM" in classes

    @property
    def has_tokenizer(self) -> bool:
        return has_tokenizer(self.folder)

    @property
    def weight_files(self) -> list[Path]:
        """The files that the weights digest covers. Synthetic weights have none."""
        return weight_files(self.folder) if self.folder and self.synthetic_seed is None else []


@dataclass(frozen=True)
class Rank:
    """One process of a group. Every rank of a side gets the same calls, at the same time."""

    index: int = 0
    count: int = 1
    slot: int = 0  # Its GPU on this node, modulo the number that it sees.
    store: str = ""  # Where the run's ranks meet: file://path or tcp://host:port.
    group: str = ""  # This group's own prefix in that store.


@dataclass(frozen=True)
class Setup:
    config: Config
    role: Role
    model: Model
    rank: Rank = Rank()
    timed: bool = False  # The only jobs will be those of `Harness.time`, so nothing need observe.

    @property
    def side(self) -> Side:
        return self.config.side(self.role)


@dataclass(frozen=True)
class Request:
    """A request yields exactly `new_tokens` tokens: end-of-sequence does not stop it early."""

    id: int  # With the seed and the position, keys the sampling noise.
    prompt: tuple[int, ...]
    new_tokens: int
    forced: tuple[int, ...] | None = None  # The tokens to decode or score, instead of sampling.
    arrival: int = 0  # It is submitted after this many engine steps, beside running requests.
    stops: bool = False  # The engine is asked for more, and to stop at the last forced token's id.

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
    padding: Literal["right", "left", "packed"] = "right"  # Of scoring.
    token_budget: int | None = None  # The most rows in one pass, which cuts prefills into chunks.
    cache_tokens: int | None = None  # Room for this many tokens' keys, which forces preemption.
    warm: bool = False  # Keep the prefix cache of earlier jobs. Otherwise it starts empty.
    graphs: bool = True  # False runs eagerly, where the user's settings have CUDA graphs.
    prompt_logprobs: bool = False  # Generation takes the forced tokens as a prompt, and scores it.
    whole_prompts: bool = False  # No prompt's rows are saved by first tokens that match by chance.


@dataclass(frozen=True)
class Job:
    requests: Sequence[Request]
    sampling: Sampling
    schedule: Schedule
    control: bool = False  # Scoring plants a difference inside the forward pass.
    replay: Sequence[Routing] | None = None  # Scoring takes these experts, where they are known.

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
    rows: int  # Less any that the engine adds for alignment.
    decode: bool = False  # Some request read keys from the cache for a single new token.
    training: bool = False  # The model was in training mode.
    gradients: bool = False
    prefill: bool = False  # Some request had several rows.
    graph: bool = False  # It replayed a CUDA graph.


@dataclass
class Activity:
    """What the engine did during a job, as opposed to what it was asked to do.

    The events are: cache_hit_tokens, prefill_chunks (that continue a prefill), preemptions,
    late_arrivals (admitted while others were decoding, where no pass mixes the two),
    left_padded_sequences, packed_sequences, padding_rows and stops.
    """

    launches: list[Launch] = field(default_factory=list)
    events: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Outcome:
    """In the order of the job's requests. A rank gives None for results that it does not hold."""

    completions: list[Any]  # Of `Completion`.
    activity: Activity
    routing: list[Routing] | None = None


@dataclass(frozen=True)
class Shown:
    """What one rank of a trainer saw while it scored one request."""

    values: bytes  # Those between its operators. Only the reference reads them.
    completion: Completion | None


@dataclass(frozen=True)
class TracedModule:
    """A module of an unknown family, and the widths of a token's row as it enters and leaves."""

    path: str
    taken: int | None
    width: int | None


@dataclass(frozen=True)
class OperatorErrors:
    """Against float32 from the same inputs, for each position: the trainer's, and stock's."""

    operator: str
    layer: int | None
    trainer: NDArray[np.float32]
    stock: NDArray[np.float32]


@dataclass(frozen=True)
class Lap:
    tokens: int
    seconds: float
    graphs: bool = False  # Every pass replayed a CUDA graph.


@dataclass(frozen=True)
class Transfer:
    """One tensor's way through a refit, between ranks of the group that joins the sides."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    readers: tuple[int, ...]  # The training ranks that hold it. The first one sends.
    writers: tuple[int, ...]


@dataclass(frozen=True)
class Remote:
    """What a running server shows: one logprob for each token, and no logits or forward passes."""

    temperature: bool  # That logprob is after the temperature.
    truncation: bool  # And after top-k and top-p.
    metrics: bool  # It counts its steps and new tokens, which are then a job's only events.


@dataclass(frozen=True)
class Capabilities:
    """A setting beyond these exits 2, and a scenario beyond them is listed as not covered."""

    stacks: tuple[Stack, ...]
    roles: tuple[Role, ...] = ("generation", "training")
    dtypes: tuple[Dtype, ...] = ("bf16",)
    placements: tuple[Placement, ...] = ("dedicated",)
    parallelism: tuple[str, ...] = ()  # The keys of `layout` that may leave their defaults.
    features: frozenset[Feature] = frozenset()  # Less those that the user's settings rule out.
    cache_block: int = 1  # The prefix cache and preemption work in blocks of this many tokens.
    # The user's limits, if any: on the requests and rows of one pass, and on a sequence's length.
    most_requests: int | None = None
    most_rows: int | None = None
    most_tokens: int | None = None
    forcing: bool = True  # Whether decoding can be made to follow `Request.forced`.
    recipes: bool = False
    router_replay: bool = False
    updates: bool = False
    timing: bool = False
    top_k_with_top_p: bool = True  # Whether its sampler takes both at once.
    fused_linears: bool = True  # Linears with one input, such as Q, K and V, are one matmul.
    paged_cache: bool = True
    adapters: bool = False  # Whether it trains with `lora`. Generation gets merged weights.
    remote: Remote | None = None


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
    location: str = ""  # Such as "node7 cuda:3".
    collectives: str | None = None  # "nccl" or "gloo", where there are several ranks.
    settings: dict[str, Any] = field(default_factory=dict)  # The engine's own, as JSON values.
    # What each linear module stores and computes in, such as ("bf16", "mxfp8").
    precision: dict[str, tuple[str, str | None]] = field(default_factory=dict)
    unlike_a_job: list[str] = field(default_factory=list)  # How the harness drove the engine.
    imports: dict[str, Any] = field(default_factory=dict)  # Where its code came from, by name.
    not_covered: dict[str, str] = field(default_factory=dict)  # What it could not show, and why.


def tie_size(top_k: int) -> int:
    """Tied routers score this many adjacent experts alike, so that top-k cuts through a group."""
    return next(size for size in range(3, top_k + 4) if top_k % size)


class Harness(ABC):
    """One side of a run. It lives in a worker process, so it may patch PyTorch freely."""

    capabilities: Capabilities

    def __init__(self, setup: Setup, progress: Progress) -> None:
        """Raise `UsageError` for anything that this engine cannot run. Load nothing yet."""
        self.setup = setup
        self.progress = progress

    @abstractmethod
    def load(self, beside: "Harness | None" = None) -> None:
        """Build the model and give it its weights.

        Colocated generation gets the loaded training harness of its process as `beside`. It uses
        that very `network`, or builds a second one in its own layout.
        """

    @abstractmethod
    def generate(self, job: Job) -> Outcome:
        """Decode token by token from the engine's cache."""

    @abstractmethod
    def score(self, job: Job) -> Outcome:
        """Run the trainer's teacher-forced forward pass over each request's forced tokens."""

    @abstractmethod
    def facts(self) -> SideFacts:
        """Describe everything that ran since `load`."""

    def trace(self, *arguments: Any) -> Any:
        """Replay a job under `harnesses.tracing`. With None, failures are not localised."""
        return None

    def module_order(self) -> list[TracedModule] | None:
        """Of a trainer, for tracing an unknown family: its modules, in the order that they end."""
        return None

    def show(self, job: Job) -> Shown | None:
        """Score one request under `harnesses.tracing`. With None, no operator is checked alone."""
        return None

    def time(self, job: Job) -> dict[Work, Lap]:
        """For the capability `timing`: do this role's work on one batch, and record nothing.

        Generation gives "prefill", "decode" and "generation", which is the whole. Training gives
        "training", a forward and a backward pass. All requests have the same lengths.
        """
        raise NotImplementedError

    # The rest is for engines whose capabilities include `updates`.

    def update(self, job: Job, advantages: Sequence[float], old: Sequence[Completion]) -> Outcome:
        """Take one GRPO step, and return the results of that step's own forward pass.

        When it returns, every rank's parameters are whole and new.
        """
        raise NotImplementedError

    def weight_digests(self) -> dict[str, tuple[str, tuple[int, ...], int]]:
        """The dtype, shape and hash of each tensor that this rank holds, read from the engine."""
        raise NotImplementedError

    def refit(self, transfers: Sequence[Transfer], bridge: Rank) -> None:
        """Send or receive new weights. Generation then drops whatever the old ones computed."""
        raise NotImplementedError

    def reload(self) -> str | None:
        """Refit with no optimizer: take other weights, the same on both sides. Or say why not."""
        return "the engine takes new weights only from a trainer"

    def shares_model(self) -> bool:
        """Whether colocated generation uses the training model itself."""
        return False

    def tie_routers(self, tied: bool) -> None:
        """For the feature "tied_routers": make router scores tie, or put the weights back."""
        raise NotImplementedError


class ReferenceWorker(Protocol):
    """The worker that tokenises, and computes the accuracy check's references."""

    def on_cpu(self) -> bool: ...
    def release(self) -> None: ...
    def limits(self) -> tuple[int, int, int]: ...
    def special_tokens(self) -> list[int]: ...
    def substitutions(self) -> list[str]: ...
    def encode_text(self, text: str) -> list[int]: ...
    def encode_prompts(self, prompts: Sequence[Prompt]) -> list[list[int]]: ...
    def score(self, job: Job, dtype: Dtype) -> list[Completion]: ...
    def check_operators(self, job: Job, shown: Sequence[Shown]) -> list[OperatorErrors]: ...


class KernelWorker(Protocol):
    """The worker that checks one side's operators by themselves."""

    def describe(self) -> dict[str, Any]: ...
    def check(self, for_a_run: bool = False) -> list[dict[str, Any]]: ...
    def recall(self, saved: bytes) -> dict[str, Any]: ...
