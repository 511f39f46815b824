"""From rows of logits to sampled tokens, logprobs and row digests, for every engine."""

import hashlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from certify.protocol import Completion, Request, Sampling
from harnesses.kernels import Kernels, truncate
from harnesses.kernels.logprobs import stock_truncate

DIGEST_ROWS = 64  # At a time, which bounds the int64 copy of the logits.
DIGEST_WORDS = 4096
CACHED_VALUES = 2**17  # About 1 MiB of float64.
PAST_A_STOP = 4  # The further tokens that an engine is asked for, where a request is to stop.
OUR_DRAW = "certify draws each token from the engine's logits, so every schedule decodes the same"
# From logits, a temperature, top-k and top-p to float32 logits, with -inf for what is cut.
Truncate = Callable[[torch.Tensor, float, int | None, float], torch.Tensor]


class Readout:
    """`kernels` is the invariant stack. Without it, `engine` truncates and PyTorch normalises.

    Logits are [rows, vocabulary], and any columns past `vocabulary` are padding. An engine's own
    arithmetic counts those too.
    """

    def __init__(
        self,
        sampling: Sampling,
        vocabulary: int,
        kernels: Kernels | None,
        engine: Truncate | None = None,
    ) -> None:
        self.sampling = sampling
        self.vocabulary = vocabulary
        self._processing = sampling.temperature, sampling.top_k, sampling.top_p
        self._truncate = truncate if kernels else engine or stock_truncate
        self._logprobs = kernels.logprobs if kernels else self._log_softmax
        self._columns = slice(None if engine and not kernels else vocabulary)

    def choose(self, logits: torch.Tensor, rows: Sequence[tuple[Request, int]]) -> torch.Tensor:
        """The next token of each row's (request, tokens so far): the forced one, or a sample."""
        forced = [request.forced[step] if request.forced else -1 for request, step in rows]
        tokens = torch.tensor(forced, device=logits.device)
        if min(forced) >= 0:
            return tokens
        keys = [(request.id, request.positions[step]) for request, step in rows]
        return torch.where(tokens < 0, self._sample(logits, keys), tokens)

    def _sample(self, logits: torch.Tensor, keys: Sequence[tuple[int, int]]) -> torch.Tensor:
        """Draw a token from each row, with noise keyed by its (request id, position)."""
        noise = [[uniform(self.sampling.seed, *key)] for key in keys]
        shares = logits.new_tensor(noise, dtype=torch.float64)
        return _in_pieces(self._draw, logits.detach(), shares)

    def _draw(self, logits: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        processed = self._truncate(logits[:, self._columns], *self._processing)
        processed = processed[:, : self.vocabulary]
        # No softmax: vLLM's invariant mode replaces it with one that cannot do float64.
        masses = processed.double().sub_(processed.amax(-1, keepdim=True))
        if masses.is_cpu:  # PyTorch's goes to MKL, which is four times slower on AMD processors.
            np.exp(masses.numpy(), out=masses.numpy())
        else:
            masses.exp_()
        cumulative = masses.cumsum_(-1)
        tokens = torch.searchsorted(cumulative, noise * cumulative[:, -1:], right=True)[:, 0]
        return tokens.clamp(max=self.vocabulary - 1)  # A row of NaN falls off the end.

    def read(self, logits: torch.Tensor, tokens: torch.Tensor) -> Completion:
        return self.read_for_loss(logits, tokens)[0]

    def read_for_loss(
        self, logits: torch.Tensor, tokens: torch.Tensor
    ) -> tuple[Completion, torch.Tensor]:
        """The results, and the processed logprobs still attached to their autograd graph."""
        logits = logits[:, self._columns]
        raw = self._logprobs(logits, tokens)
        processed = raw
        if self.sampling.processes:
            processed = self._logprobs(logits, tokens, *self._processing)
        arrays = tokens, raw, processed, row_digests(logits.detach()[:, : self.vocabulary])
        return Completion(*(array.detach().cpu().numpy() for array in arrays)), processed

    def read_across(
        self, group: Any, logits: torch.Tensor, tokens: torch.Tensor, held: torch.Tensor
    ) -> tuple[Completion, torch.Tensor]:
        """`read_for_loss` for ranks that each have the logits of the tokens that they have `held`.

        Each gets all results. Its logprobs have a gradient only at its own tokens.
        """
        own, attached = self.read_for_loss(logits, tokens[held])
        parts: list[Any] = [None] * group.size()
        torch.distributed.all_gather_object(parts, (held.nonzero()[:, 0].cpu().numpy(), own), group)
        places, results = zip(*parts, strict=True)
        order = np.concatenate(places).argsort()
        whole = Completion(*(column[order] for column in vars(join(results)).values()))
        return whole, attached.new_tensor(whole.processed).masked_scatter(held, attached)

    def _log_softmax(
        self, logits: torch.Tensor, tokens: torch.Tensor, *processing: Any
    ) -> torch.Tensor:
        def read(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
            logits = self._truncate(logits, *processing) if processing else logits.float()
            return logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0]

        return _in_pieces(read, logits, tokens)


def join(parts: Sequence[Completion]) -> Completion:
    columns = zip(*(vars(part).values() for part in parts), strict=True)
    return Completion(*(np.concatenate(column) for column in columns))


def split(whole: Completion, lengths: Sequence[int]) -> list[Completion]:
    columns = (np.split(column, np.cumsum(lengths)[:-1]) for column in vars(whole).values())
    return [Completion(*part) for part in zip(*columns, strict=True)]


def uniform(seed: int, request: int, position: int) -> float:
    digest = hashlib.sha256(f"{seed}/{request}/{position}".encode()).digest()
    return (int.from_bytes(digest[:8], "little") >> 11) / 2**53


def row_digests(rows: torch.Tensor, at_once: int = DIGEST_ROWS) -> torch.Tensor:
    """A 64-bit hash of each row's float32 bits. Changing any one value always changes it.

    It is a sum of integers, modulo 2^64, so the order of summation does not matter.
    """
    multipliers = _multipliers(rows.shape[1], rows.device)

    def digest(chunk: torch.Tensor) -> torch.Tensor:
        words = chunk.detach().float().contiguous().view(torch.int32)
        if words.is_cpu:  # In one pass, where PyTorch takes three.
            return torch.from_numpy(np.einsum("ij,j->i", words.numpy(), multipliers.numpy()))
        return (words.long() * multipliers).sum(-1)

    return torch.cat([_in_pieces(digest, chunk) for chunk in rows.split(at_once)])


def _in_pieces(function: Callable[..., torch.Tensor], *rows: torch.Tensor) -> torch.Tensor:
    """On a CPU, a few rows at a time, so that what it computes from them stays in the cache."""
    at_once = 1 + CACHED_VALUES // rows[0].shape[1]
    if not rows[0].is_cpu or len(rows[0]) <= at_once:
        return function(*rows)
    return torch.cat(list(map(function, *(it.split(at_once) for it in rows))))


def tensor_digest(tensor: torch.Tensor) -> int:
    """A 64-bit hash of a tensor's bytes, computed where the tensor is."""
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    data = torch.nn.functional.pad(data, (0, -len(data) % (4 * DIGEST_WORDS)))
    blocks = data.view(torch.float32).view(-1, DIGEST_WORDS)
    sums = row_digests(blocks, DIGEST_ROWS * 64).cpu().numpy()
    return int.from_bytes(hashlib.sha256(sums.tobytes()).digest()[:8], "little")


@cache
def _multipliers(width: int, device: torch.device) -> torch.Tensor:
    stream = hashlib.shake_128(b"certify row digest").digest(8 * width)
    return torch.from_numpy(np.frombuffer(stream, "<i8") | 1).to(device)
