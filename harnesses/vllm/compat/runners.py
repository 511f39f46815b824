"""vLLM's two model runners. Older releases use V1 on a CPU, and for most MoE and hybrid models."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from torch import Tensor

from harnesses.vllm.compat.internals import Internals, Pass
from harnesses.vllm.compat.samplers import is_v1
from harnesses.vllm.compat.seams import patched, require, wrap


def internals_of(engine: Any) -> Internals:
    runner = engine.model_executor.driver_worker.worker.model_runner
    kind = RunnerV1 if is_v1(runner) else RunnerV2
    return kind(engine.engine_core.engine_core.scheduler, runner)


class RunnerV2(Internals):
    def before_each_pass(self, listener: Callable[[Pass], None]) -> None:
        def prepare_inputs(original: Any, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
            batch = original(scheduled, *args, **kwargs)
            starts = batch.num_computed_tokens_np.astype(np.int64)
            modes = [arg.cg_mode for arg in (*args, *kwargs.values()) if hasattr(arg, "cg_mode")]
            upcoming = Pass(
                names=batch.req_ids,
                starts=starts,
                ends=starts + batch.num_scheduled_tokens,
                known=batch.prefill_len_np.astype(np.int64),
                admitted={r.req_id: r.num_computed_tokens for r in scheduled.scheduled_new_reqs},
                padded_rows=batch.num_tokens_after_padding,
                graph=any(mode.name != "NONE" for mode in modes),
            )
            listener(upcoming)
            return batch

        wrap(self.runner, "prepare_inputs", prepare_inputs)

    def without_graphs(self) -> AbstractContextManager:
        manager = getattr(self.runner, "cudagraph_manager", None)
        return patched(manager, "_graphs_captured", False) if manager else nullcontext()

    def watching_prompts(self, listener: Callable[[int, Tensor], None]) -> AbstractContextManager:
        if (worker := self.runner.prompt_logprobs_worker) is None:
            return nullcontext()
        compute = worker.compute_prompt_logprobs

        def watched(head: Any, hidden: Tensor, *args: Any) -> Any:
            return compute(_watched(head, hidden, listener), hidden, *args)

        return patched(worker, "compute_prompt_logprobs", watched)


class RunnerV1(Internals):
    def before_each_pass(self, listener: Callable[[Pass], None]) -> None:
        runner, known = self.runner, dict[str, int]()
        pending: list[Any] = []

        def prepare_inputs(original: Any, scheduled: Any, *args: Any) -> Any:
            pending.append(scheduled)
            return original(scheduled, *args)

        def choose_graph(original: Any, *args: Any, **kwargs: Any) -> Any:
            mode, shape, *_ = chosen = original(*args, **kwargs)
            scheduled, names = pending.pop(), list(runner.input_batch.req_ids)
            starts = runner.input_batch.num_computed_tokens_cpu[: len(names)].astype(np.int64)
            entering = {request.req_id for request in scheduled.scheduled_new_reqs}
            entering |= scheduled.scheduled_cached_reqs.resumed_req_ids
            known.update({name: runner.requests[name].num_tokens for name in entering})
            upcoming = Pass(
                names=names,
                starts=starts,
                ends=starts + [scheduled.num_scheduled_tokens[name] for name in names],
                known=np.array([known[name] for name in names]),
                admitted={it: int(starts[row]) for row, it in enumerate(names) if it in entering},
                padded_rows=shape.num_tokens,
                graph=mode.name != "NONE",
            )
            listener(upcoming)
            return chosen

        wrap(runner, "_prepare_inputs", prepare_inputs)
        wrap(runner, "_determine_batch_execution_and_padding", choose_graph)

    def without_graphs(self) -> AbstractContextManager:
        return patched(self.runner.cudagraph_dispatcher, "keys_initialized", False)

    def watching_prompts(self, listener: Callable[[int, Tensor], None]) -> AbstractContextManager:
        require(self.runner, "_get_prompt_logprobs_dict")
        compute, network = self.runner._get_prompt_logprobs_dict, self.runner.get_model()

        def watched(hidden: Tensor, *args: Any) -> Any:
            head = _watched(network.compute_logits, hidden, listener)
            with patched(network, "compute_logits", head):
                return compute(hidden, *args)

        return patched(self.runner, "_get_prompt_logprobs_dict", watched)


def _watched(head: Any, hidden: Tensor, listener: Callable[[int, Tensor], None]) -> Any:
    """vLLM puts slices of the pass's rows through the head."""

    def watched(rows: Tensor) -> Tensor:
        logits = head(rows)
        listener(int(rows.storage_offset() - hidden.storage_offset()) // hidden.stride(0), logits)
        return logits

    return watched
