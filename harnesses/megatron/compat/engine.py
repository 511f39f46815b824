"""Megatron's dynamic engine, with seams to limit its schedule, watch its passes and sample."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.inference import batch_dimensions_utils
from megatron.core.inference.contexts import DynamicInferenceContext
from megatron.core.inference.engines import DynamicInferenceEngine
from megatron.core.inference.model_inference_wrappers.gpt.gpt_inference_wrapper import (
    GPTInferenceWrapper,
)
from megatron.core.inference.text_generation_controllers.text_generation_controller import (
    TextGenerationController,
)

from certify.protocol import Schedule
from harnesses.megatron.compat import patched

# From each active request's row of logits and its id, to its next token. The id is None for a
# prefill that is not finished, whose token the engine discards.
Sampler = Callable[[torch.Tensor, list[int | None]], torch.Tensor]


@dataclass(frozen=True)
class Pass:
    """A forward pass that the engine is about to run."""

    spans: list[tuple[int, int, int]]  # Each request's id, first position and rows, in row order.
    padded_rows: int
    graph: bool


class _NoTokenizer:
    """Requests are token ids, and nothing ends one early."""

    eod, bos = -1, None

    def detokenize(self, tokens: Any, **options: Any) -> str:
        return ""


def start(network: Any, config: Any, aligned: bool, capturing: AbstractContextManager) -> Any:
    """`aligned` rounds the graphs' sizes to 64 tokens, as Megatron's invariant mode does.

    The first pass of the graphs' capture, if there is one, runs inside `capturing`.
    """
    alignment = patched(batch_dimensions_utils, "_batch_invariant_mode_enabled", lambda: True)
    with alignment if aligned else nullcontext():
        context = DynamicInferenceContext(network.config, config)
    wrapper = GPTInferenceWrapper(network, context)
    controller = TextGenerationController(wrapper, _NoTokenizer())
    contexts = iter([capturing])
    with _around_passes(wrapper, lambda: next(contexts, nullcontext())):
        return DynamicInferenceEngine(controller, context)


@contextmanager
def limited(engine: Any, schedule: Schedule) -> Iterator[None]:
    """Narrow a drained engine's budgets. Building another would capture every graph again."""
    context, allocator = engine.context, engine.context.kv_block_allocator
    with ExitStack() as stack:
        if not schedule.graphs:
            stack.enter_context(patched(context, "cuda_graph_batch_dimensions_list", []))
        if (budget := schedule.token_budget) is not None:
            name = "_chunked_prefill_token_budget"
            left = min(budget, context.max_tokens)
            stack.enter_context(patched(engine, name, lambda: left - context.active_token_count))
        if schedule.cache_tokens is not None:
            wanted = -(-schedule.cache_tokens // context.block_size_tokens)
            if (spare := allocator.get_allocatable_count() - wanted) > 0:
                withheld = allocator.allocate_memory_blocks(spare).clone()
                stack.callback(allocator.release_memory_blocks, withheld)
        yield


@contextmanager
def observed(
    engine: Any, around: Callable[[Pass], AbstractContextManager], sample: Sampler
) -> Iterator[None]:
    context, controller = engine.context, engine.controller
    captured = (
        engine.cuda_graph_impl == "local" and engine.inference_cuda_graph_scope.name != "none"
    )

    def active(values: torch.Tensor) -> list[int]:
        return values[context.paused_request_count : context.total_request_count].tolist()

    def around_pass() -> AbstractContextManager:
        # An idle rank runs dummy passes, so that its experts serve the other ranks.
        if context._bookkeeping_no_real_work:
            return nullcontext()
        ids, firsts = active(context.request_ids), active(context.request_kv_length_offsets)
        spans = list(zip(ids, firsts, active(context.request_query_lengths), strict=True))
        # The context pads to a graph's shape even if the settings leave no graph to replay.
        graph = context.using_cuda_graph_this_step() and captured
        return around(Pass(spans, context.padded_active_token_count, graph))

    def sample_kernel(
        logits: torch.Tensor, count: int, *_: Any, gather_indices: Any, output: Any, **__: Any
    ) -> torch.Tensor:
        rows = logits[:count] if gather_indices is None else logits[gather_indices[:count]]
        unfinished = context.chunked_prefill_request_id
        ids = [None if id == unfinished else id for id in active(context.request_ids)]
        return output.copy_(sample(rows, ids))

    with (
        _around_passes(controller.inference_wrapped_model, around_pass),
        patched(controller._sampling, "sample_kernel", sample_kernel),
    ):
        yield


def _around_passes(
    wrapper: Any, around: Callable[[], AbstractContextManager]
) -> AbstractContextManager:
    step = wrapper.run_one_forward_step

    def run(*arguments: Any) -> Any:
        with around():
            return step(*arguments)

    return patched(wrapper, "run_one_forward_step", run)
