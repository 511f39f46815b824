"""Count the tokens whose logprobs differ in a training job, and gather evidence of the cause."""

import json
import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harnesses.common.readout import tensor_digest
from harnesses.tracing.live import hash_pass
from harnesses.transformers import coverage, sites
from harnesses.transformers.head import model_logprobs
from harnesses.transformers.loading import checkpoint_parts

COMPARED, MISMATCHED = "certify/compared", "certify/mismatched"
TRACED_TOKENS = 4096
LOG = logging.getLogger("harnesses")


class Parity:
    """One rank's counts since the last `reset`."""

    def __init__(self) -> None:
        self.compared = self.mismatched = 0
        self.suspect: list[int] | None = None  # The tokens before the first that differed.
        self.explained = False

    def compare(
        self, generated: Tensor, trained: Tensor, mask: Tensor, before: Callable[[int, int], Tensor]
    ) -> None:
        """All are [batch, n]. `before(row, column)` gives the real tokens that precede one."""
        generated, trained, mask = generated.to(trained.device), trained.detach(), mask.bool()
        equal = generated.float().view(torch.int32) == trained.view(torch.int32)
        differing = (mask.to(trained.device) & ~(equal & trained.isfinite())).nonzero()
        self.compared += int(mask.sum())
        self.mismatched += len(differing)
        if len(differing) and self.suspect is None and not self.explained:
            row, column = differing[0].tolist()
            self.suspect = before(row, column).tolist()
            LOG.warning(
                "certify: logprobs differ, first at position %d of a sequence: %r in generation, "
                "and %r in training. The cause is looked for after the next refit.",
                *(len(self.suspect), float(generated[row, column]), float(trained[row, column])),
            )

    def totals(self, group: Any = None) -> dict[str, int]:
        """Over the ranks of `group`, which all call this."""
        counts = _from_all((self.compared, self.mismatched), group)
        return dict(zip((COMPARED, MISMATCHED), map(sum, zip(*counts, strict=True)), strict=True))

    def reset(self) -> None:
        self.compared = self.mismatched = 0

    def unexplained(self) -> list[int] | None:
        """Every rank calls this, and gets the same sequence. A job is explained only once."""
        found = next(filter(None, _from_all(self.suspect)), None)
        self.suspect, self.explained = None, self.explained or found is not None
        return found and found[:TRACED_TOKENS]


def evidence(
    model: Any, tokens: Tensor, weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype
) -> str:
    """For `vllm.inspection.explain`. Call it on every rank, under the job's autocast."""
    spec, digests = coverage.text_spec(coverage.unwrap(model)), dict[str, int]()
    for name, tensor in weights:
        rounded = tensor if name.endswith("e_score_correction_bias") else tensor.to(dtype)
        parts = checkpoint_parts(spec.names, name, tensor.shape)
        pieces = rounded.reshape(len(parts), -1)
        digests |= {it[0]: tensor_digest(piece) for it, piece in zip(parts, pieces, strict=True)}
    positions = torch.arange(len(tokens), device=tokens.device)
    inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
    hashes = hash_pass(
        model, spec, sites, lambda: model_logprobs(model, tokens[None, :1], inputs), len(tokens)
    )
    return json.dumps({"tokens": tokens.tolist(), "weights": digests, "hashes": hashes})


def _from_all(own: Any, group: Any = None) -> list[Any]:
    if not dist.is_initialized():
        return [own]
    found = [None] * dist.get_world_size(group)
    dist.all_gather_object(found, own, group)
    return found
