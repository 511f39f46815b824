"""A Transformers model's logprobs, with `token_logprobs` in the place of its head."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from harnesses.common.forwards import Invariant, is_replaced, lacking
from harnesses.training import token_logprobs
from harnesses.transformers import coverage, lora
from harnesses.transformers.dtypes import cast


def model_logprobs(
    model: Any, tokens: Tensor, inputs: dict[str, Any], **options: Any
) -> tuple[Tensor, Tensor, Any]:
    """Call an invariant `model`, wrapped or not, on `inputs`, and never hold all of its logits.

    `tokens[batch, n]` are those that the last n columns predict, and `options` go to
    `token_logprobs`. Return the logprobs, the entropies or else zeros, and the model's output.
    """
    with fused_head(model, tokens, **options):
        output = model(**{"use_cache": False} | inputs)
    if output.logits.dtype != torch.float32:
        raise ValueError(
            f"A wrapper rounded logprobs to {output.logits.dtype}. Unset output_dtype."
        )
    return *output.logits.unbind(-1), output


@contextmanager
def fused_head(model: Any, tokens: Tensor, **options: Any) -> Iterator[None]:
    """Meanwhile the model's logits are [batch, n, 2]: each token's logprob, and its entropy."""
    inner = coverage.unwrap(model)
    head, config = coverage.unwrap(inner.get_output_embeddings()), inner.config
    if not is_replaced(head):
        raise ValueError(lacking("The head"))
    with ExitStack() as undo:
        if (divisor := getattr(config, "logits_scaling", 1)) != 1:
            undo.callback(setattr, config, "logits_scaling", divisor)
            config.logits_scaling = 1  # Or the model would divide the results.
        undo.callback(setattr, head, "forward", head.forward)
        score = partial(token_logprobs, divisor=divisor, **options)
        head.forward = Invariant(_score, head, score, tokens)
        yield


def _score(head: Any, score: Any, tokens: Tensor, hidden: Any) -> Tensor:
    """The results leave as the head's own, so that FSDP hangs its backward hooks on them."""
    weight, group = cast(head.weight), None
    if head.bias is not None or lora.active(head):
        raise ValueError("The fused head takes no bias and no adapter. Use token_logprobs(logits).")
    if isinstance(weight, DTensor):
        mesh, placements = weight.device_mesh, (weight.placements, hidden.placements)
        if placements != ((Shard(0),), (Replicate(),)) or len(weight) % mesh.size():
            raise ValueError("A parallel head needs ColwiseParallel, and even shards.")
        weight, hidden, group = weight.to_local(), hidden.to_local(), mesh.get_group()
    rows = cast(hidden[:, hidden.shape[1] - tokens.shape[1] :]).to(weight.dtype)
    logprobs, entropies = score(rows, tokens.to(rows.device), weight, group=group)
    both = torch.stack(
        [logprobs, torch.zeros_like(logprobs) if entropies is None else entropies], -1
    )
    return both if group is None else DTensor.from_local(both, mesh, [Replicate()])
