"""What every engine's timed path shares: a clock, and sampling that records nothing."""

import time
from collections import Counter, defaultdict

import torch

from certify.protocol import Job, Lap, UsageError, Work
from harnesses.kernels import Kernels, truncate
from harnesses.kernels.logprobs import stock_truncate


def now(device: torch.device) -> float:
    """The time, once the device has finished all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


class Stopwatch:
    """Times one generation, from its creation, and splits that into prefill and decode.

    It reads the clock only where the kind of pass changes. Decode steps of less than the whole
    batch count towards neither.
    """

    def __init__(self, job: Job, device: torch.device) -> None:
        self.job, self.device = job, device
        self.work: Work | None = None
        self.tokens: Counter[Work | None] = Counter()
        self.seconds: dict[Work | None, float] = defaultdict(float)
        self.eager: set[Work | None] = set()
        self.since = now(device)

    def before_pass(self, requests: int, rows: int, graph: bool = False) -> None:
        whole = requests == len(self.job.requests)
        work: Work | None = "prefill" if rows > requests else "decode" if whole else None
        if work != self.work:
            self._turn_to(work)
        self.tokens[work] += rows
        if not graph:
            self.eager.add(work)

    def stop(self) -> dict[Work, Lap]:
        self._turn_to(None)
        if not self.tokens["decode"]:
            raise UsageError(
                f"The engine never decoded all {len(self.job.requests):,} requests in one pass. "
                "Lower bench.batch_sizes, or raise bench.new_tokens or the engine's limits on "
                "requests and cache in generation.options."
            )
        parts: tuple[Work, ...] = "prefill", "decode"
        laps = {it: Lap(self.tokens[it], self.seconds[it], it not in self.eager) for it in parts}
        laps["generation"] = Lap(self.job.tokens, sum(self.seconds.values()), not self.eager)
        return laps

    def _turn_to(self, work: Work | None) -> None:
        reading = now(self.device)
        self.seconds[self.work] += reading - self.since
        self.work, self.since = work, reading


class Head:
    """From logits to tokens and logprobs. `kernels` is None for PyTorch's own arithmetic."""

    def __init__(
        self, job: Job, vocabulary: int, kernels: Kernels | None, device: torch.device
    ) -> None:
        sampling = job.sampling
        self.vocabulary, self.kernels, self.processes = vocabulary, kernels, sampling.processes
        self.device = device
        self.processing = sampling.temperature, sampling.top_k, sampling.top_p
        # Ranks that share a request must draw the same token.
        self.generator = torch.Generator(device).manual_seed(sampling.seed)

    def draw(self, logits: torch.Tensor) -> torch.Tensor:
        """Sample a token from each row, and bring its logprob to the host."""
        logits = logits[:, : self.vocabulary]
        if self.processes:
            logits = (truncate if self.kernels else stock_truncate)(logits, *self.processing)
        probabilities = logits.float().softmax(-1)
        noise = torch.empty_like(probabilities).exponential_(generator=self.generator)
        tokens = probabilities.div_(noise).argmax(-1)
        self._logprobs(logits, tokens).cpu()
        return tokens

    def loss(self, logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """Over every row of `logits[batch, length, V]`. The last predicts the first token."""
        logits, labels = logits.flatten(0, 1)[:, : self.vocabulary], tokens.roll(-1, 1).flatten()
        if self.kernels:
            return -self.kernels.logprobs(logits, labels, *self.processing).mean()
        if self.processes:
            logits = stock_truncate(logits, *self.processing)
        return -self._logprobs(logits, labels).mean()

    def _logprobs(self, logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        if self.kernels:
            return self.kernels.logprobs(logits, tokens)
        # Not `dtype=`: the engines' own invariant log_softmax refuses to widen.
        return logits.float().log_softmax(-1).gather(1, tokens[:, None])[:, 0]


def drop_gradients(network: torch.nn.Module) -> None:
    assert any(it.grad is not None for it in network.parameters()), "no backward pass ran"
    network.zero_grad()
