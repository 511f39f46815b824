"""vLLM's executor for ranks that something else started, extended to pipeline stages."""

from concurrent.futures import Future
from typing import Any

from vllm.distributed import get_pp_group
from vllm.v1.executor.uniproc_executor import ExecutorWithExternalLauncher


class RankExecutor(ExecutorWithExternalLauncher):
    """Every rank runs its own scheduler, so each needs the tokens that the last stage samples."""

    supports_pp = True

    def sample_tokens(self, grammar_output: Any, non_block: bool = False) -> Any:
        stages = get_pp_group()
        output = stages.broadcast_object(
            super().sample_tokens(grammar_output), src=stages.world_size - 1
        )
        if not non_block:
            return output
        future: Future[Any] = Future()
        future.set_result(output)
        return future
