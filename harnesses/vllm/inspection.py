"""What a training job asks of its vLLM workers, by name through `collective_rpc`."""

import json
import logging
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from certify.core.spec import ModelSpec
from harnesses.common.forwards import refuse
from harnesses.common.readout import tensor_digest
from harnesses.kernels import AttentionBatch
from harnesses.models.architecture import spec_of
from harnesses.vllm import compat, coverage

REQUIRE, EXPLAIN = "certify_require", "certify_explain"
ELSEWHERE = (
    "So look at the token ids, the sampler's settings, a stale prefix cache, or a refit that "
    "failed only once. `certify run` with suite=standard tries every schedule."
)


def require(runner: Any) -> None:
    """For a caller that sees only whether the call failed."""
    refuse(coverage.worker_gaps(runner))


def explain(runner: Any, evidence: str) -> str:
    """Say why this engine differs from a trainer's `frameworks.parity.evidence`, and log that."""
    from vllm.distributed import get_pp_group, get_tp_group

    from harnesses.vllm.weights import find_pieces

    given, network = json.loads(evidence), compat.text_model(runner)
    spec = spec_of(compat.text_config(runner.vllm_config.model_config))
    pieces = {
        name: it for name, it in find_pieces(network, spec).items() if name in given["weights"]
    }
    stale = [
        it for it in sorted(pieces) if tensor_digest(pieces[it].whole()) != given["weights"][it]
    ]
    agree = f"After a refit, {len(pieces):,} tensors are equal on both sides, and none differs."
    if stale:
        counted = f"{len(stale):,} of vLLM's {len(pieces):,} tensors are not the trainer's"
        why = f"Stale weights: after a refit, {counted}, first {stale[0]}."
    elif spec.recurrent or get_pp_group().world_size > 1:
        why = f"{agree} Hybrids and pipelines are not traced inside a job. {ELSEWHERE}"
    elif found := _first_operator(runner, spec, given):
        why = f"{agree} The first operator that differs is {found}."
    else:
        why = f"{agree} Every operator agrees on a plain prefill of the sequence. {ELSEWHERE}"
    if get_tp_group().rank_in_group == 0:
        logging.getLogger("harnesses").warning("certify: %s", why)
    return why


def _first_operator(runner: Any, spec: ModelSpec, given: dict[str, Any]) -> str | None:
    """The pass goes round the scheduler and the cache, which may be asleep or in use."""
    from vllm.distributed import get_tp_group
    from vllm.forward_context import set_forward_context

    from harnesses.tracing.live import first_difference, hash_pass
    from harnesses.vllm import sites

    config, network, group = runner.vllm_config, compat.text_model(runner), get_tp_group()
    tokens = given["tokens"][: config.scheduler_config.max_num_batched_tokens]
    positions = torch.arange(len(tokens), device=runner.device)
    with ExitStack() as stack:
        stack.enter_context(set_forward_context(None, config, num_tokens=len(tokens)))
        for module in network.modules():
            if compat.module_kind(module) == "attention":
                stack.enter_context(
                    compat.patched(module, "forward", partial(_uncached, module.impl))
                )
        run = partial(network, positions.new_tensor(tokens), positions)
        own = hash_pass(
            network, spec, sites, run, len(tokens), (group.rank_in_group, group.world_size)
        )
    shards: list[Any] = [None] * group.world_size
    torch.distributed.all_gather_object(shards, own, group.cpu_group)
    return first_difference(spec, {int(key): it for key, it in given["hashes"].items()}, shards)


def _uncached(impl: Any, *operands: Tensor) -> Tensor:
    by_head = operands[0].dim() == 3
    q, k, v = (it if by_head else it.unflatten(1, (-1, impl.head_size)) for it in operands)
    offsets = torch.tensor([0, len(q)], dtype=torch.int32, device=q.device)
    batch = AttentionBatch(offsets, offsets.diff(), len(q), key_offsets=offsets)
    output = q.new_empty((*q.shape[:2], v.shape[2]))
    impl.attend(output, q, k, v, batch, impl.scale, impl.window, impl.sinks)
    return output if by_head else output.flatten(1)


METHODS: dict[str, Any] = {
    coverage.METHOD: coverage.worker_gaps,
    REQUIRE: require,
    EXPLAIN: explain,
}
