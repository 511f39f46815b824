"""A vLLM executor for ranks that certify started, each of which runs a scheduler of its own.

It is vLLM's `external_launcher` extended to pipeline stages, which that executor refuses.
"""

import os
from concurrent.futures import Future
from typing import Any

import torch.distributed as dist
from vllm.distributed import get_pp_group, get_world_group
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from harnesses.vllm import compat


class RankExecutor(UniProcExecutor):
    supports_pp = True

    def _init_executor(self) -> None:
        super()._init_executor()
        compat.replace(self.driver_worker, "global_rank", dist.get_rank())

    def _distributed_args(self) -> tuple[str, int, int]:
        return "env://", dist.get_rank(), int(os.environ["LOCAL_RANK"])

    def collective_rpc(self, *args: Any, **options: Any) -> Any:
        """With every rank's answer, so that all schedulers plan the same cache."""
        result = super().collective_rpc(*args, **options)
        if options.get("single_value") or options.get("non_block"):
            return result
        answers = [None] * dist.get_world_size()
        dist.all_gather_object(answers, result[0], get_world_group().cpu_group)
        return answers

    def sample_tokens(self, grammar_output: Any, non_block: bool = False) -> Any:
        """Only the last stage samples."""
        stages, own = get_pp_group(), super().sample_tokens(grammar_output)
        output = stages.broadcast_object(own, src=stages.world_size - 1)
        if not non_block:
            return output
        future: Future[Any] = Future()
        future.set_result(output)
        return future
