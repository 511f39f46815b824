"""The logprobs of a trainer, with the bits that generation returned. See docs/training.md."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from harnesses import kernels
from harnesses.kernels.collectives import exchange, gathered, shared

__all__ = ["token_logprobs"]

LOGITS_AT_ONCE = 2**27


def token_logprobs(
    x: Tensor,
    tokens: Tensor,
    head: Tensor | None = None,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    support: Tensor | None = None,
    entropy: bool = False,
    group: Any = None,
    vocabulary: int | None = None,
    banned_from: int | None = None,
    divisor: float = 1.0,
    chunk: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The float32 logprobs of `tokens[...]`, and with `entropy` their distributions' entropies.

    `x[..., H]` are the hidden states that predict them, and `head[V, H]` is the head's weight.
    Without `head`, `x[..., V]` are logits. Either way the logprobs have the bits of `linear`, a
    division by `divisor`, and `logprobs`. Logits exist for `chunk` tokens at a time, and the
    backward pass computes them again. A negative token is skipped, and gives zeros.

    `support[..., K]` keeps only those ids of each distribution, and is padded with -1. Ids from
    `banned_from` on get -inf. Entropy follows the temperature alone, and is not invariant.

    The ranks of `group` each hold an equal part of V, in rank order, and all get the whole result.
    Ids from `vocabulary` on are padding.
    """
    if x.shape[:-1] != tokens.shape or (support is not None and support.shape[:-1] != tokens.shape):
        raise ValueError(
            f"token_logprobs: x is {list(x.shape)}, but tokens is {list(tokens.shape)}. Give x, "
            "and any support, one row for each token."
        )
    group = group if group is not None and group.size() > 1 else None
    width = (x.shape[-1] if head is None else len(head)) * (group.size() if group else 1)
    vocabulary = width if vocabulary is None else vocabulary
    if vocabulary > width or bool((tokens >= vocabulary).any()):
        raise ValueError(
            f"token_logprobs: the logits have {width} columns, the vocabulary {vocabulary} ids, "
            f"and the largest token is {int(tokens.max())}. If V is split over ranks, pass group."
        )
    places = (tokens.flatten() >= 0).nonzero()[:, 0]
    chunks = places.split(chunk or max(1, LOGITS_AT_ONCE // width))
    scorer = _Scorer(
        tokens.flatten(),
        None if support is None else support.flatten(0, -2),
        (temperature, top_k, top_p),
        entropy,
        group,
        vocabulary,
        banned_from,
        divisor,
    )
    if group and head is not None:
        x = shared(x, group)
    logprobs, entropies = _Chunked.apply(scorer, chunks, x.reshape(-1, x.shape[-1]), head).unbind(1)
    return logprobs.reshape(tokens.shape), entropies.reshape(tokens.shape) if entropy else None


@dataclass(frozen=True)
class _Scorer:
    tokens: Tensor
    support: Tensor | None
    processing: tuple[float, int | None, float]
    entropy: bool
    group: Any
    vocabulary: int
    banned_from: int | None
    divisor: float

    def own(self, x: Tensor) -> Tensor:
        """Each rank normalises its share of a chunk's rows."""
        return self._by_rank(x)[self.group.rank()] if self.group else x

    def __call__(self, places: Tensor, x: Tensor, head: Tensor | None) -> Tensor:
        """[rows, 2]: the logprob and the entropy, of this rank's `own` rows of `places`."""
        logits = x if head is None else kernels.linear(x, head)
        if self.group:
            logits = exchange(self._by_rank(logits), self.group).transpose(0, 1).flatten(1)
        logits = whole = logits[:, : self.vocabulary]
        if self.divisor != 1:
            logits = whole = logits / self.divisor
        if self.banned_from is not None and self.banned_from < self.vocabulary:
            banned = self.vocabulary - self.banned_from
            logits = pad(logits[:, :-banned], (0, banned), value=-torch.inf)
        if self.support is not None:
            ids = self.own(self.support[places]).long()
            kept = logits.new_zeros((len(logits), self.vocabulary + 1), dtype=torch.bool)
            kept.scatter_(1, ids.where(ids >= 0, self.vocabulary), True)
            logits = logits.masked_fill(~kept[:, :-1], -torch.inf)
        logprobs = kernels.logprobs(logits, self.own(self.tokens[places]), *self.processing)
        entropies = torch.zeros_like(logprobs)
        if self.entropy:
            every = (whole.float() / self.processing[0]).log_softmax(-1)
            entropies = -(every.exp() * every.clamp(min=torch.finfo().min)).sum(-1)
        return torch.stack([logprobs, entropies], 1)

    def _by_rank(self, x: Tensor) -> Tensor:
        ranks = self.group.size()
        padded = pad(x, (0, 0) * (x.dim() - 1) + (0, -len(x) % ranks))
        return padded.unflatten(0, (ranks, len(padded) // ranks))


class _Chunked(torch.autograd.Function):
    """Unlike checkpointing each chunk, it sums the head's gradient in float32."""

    @staticmethod
    def forward(
        ctx: Any, scorer: _Scorer, chunks: list[Tensor], x: Tensor, head: Tensor | None
    ) -> Tensor:
        ctx.scorer, ctx.chunks = scorer, [it for it in chunks if len(it)]
        ctx.save_for_backward(x, head)
        results = x.new_zeros((len(x), 2), dtype=torch.float32)
        for places in ctx.chunks:
            own = scorer(places, x[places], head)
            results[places] = gathered(own, scorer.group)[: len(places)] if scorer.group else own
        return results

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor, Tensor | None]:
        (x, head), trained = ctx.saved_tensors, ctx.needs_input_grad[3]
        of_x = torch.zeros_like(x)
        of_head = torch.zeros_like(head, dtype=torch.float32) if trained else None
        head = head if head is None else head.detach().requires_grad_(trained)
        for places in ctx.chunks:
            rows = x[places].requires_grad_()
            with torch.enable_grad():
                results = ctx.scorer(places, rows, head)
            leaves: list[Any] = [rows, head] if trained else [rows]
            found = torch.autograd.grad(results, leaves, ctx.scorer.own(grad[places]))
            of_x[places] = found[0]
            if of_head is not None:
                of_head += found[1]
        return None, None, of_x, of_head
