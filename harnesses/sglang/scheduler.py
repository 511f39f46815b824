"""SGLang's scheduler in this process, with functions in place of its sockets."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sglang.srt.managers import io_struct, scheduler
from sglang.srt.server_args import PortArgs
from torch import Tensor

from harnesses.sglang import compat


@dataclass(frozen=True)
class Pass:
    """The forward pass that SGLang is about to make, with an entry for each request."""

    names: list[str]
    starts: NDArray[np.int64]  # The position of its first row.
    ends: NDArray[np.int64]
    unfinished: str | None  # The request whose prefill goes on in a later pass.
    decode: bool
    graph: bool


class Engine:
    def __init__(self, arguments: Any, rank: int, gpu: int) -> None:
        ranks = scheduler.SpawnRanks(world_rank=rank, dp_rank=None, gpu_id=gpu)
        scheduler.publish(arguments, role="scheduler", ranks=ranks)
        self.scheduler = scheduler.Scheduler(arguments, PortArgs.init_new(arguments))
        self.runner = self.scheduler.tp_worker.model_runner
        runners = self.runner.decode_cuda_graph_runner, self.runner.prefill_cuda_graph_runner
        self._graphs = [it for it in runners if it not in (None, self.runner.eager_runner)]

    def serve(self, poll: Callable[[], list[Any] | None], answer: Callable[[Any], None]) -> None:
        """Run SGLang's own event loop. Each turn takes requests from `poll`, and None ends it."""
        own = self.scheduler

        def ingest() -> None:
            requests = poll()
            own.gracefully_exit = requests is None
            own.process_input_requests(requests or [])

        own.gracefully_exit = False
        with ExitStack() as stack:
            stack.enter_context(compat.patched(own, "ingest_requests", ingest))
            for channel in own.ipc_channels.send_to_tokenizer, own.ipc_channels.send_to_detokenizer:
                sender = compat.patched(channel, "send_output", lambda it, *_, **__: answer(it))
                stack.enter_context(sender)
            own.run_event_loop()

    def is_idle(self) -> bool:
        return bool(self.scheduler.is_fully_idle())

    def drop_prefix_cache(self) -> None:
        if not self.scheduler.flush_cache(empty_cache=False):
            raise RuntimeError("SGLang did not empty its radix cache")

    def around_each_pass(self, before: Callable[[Pass], None], after: Callable[[], None]) -> None:
        batches: list[Any] = []

        def run_batch(original: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
            batches[:] = [batch]
            return original(batch, *args, **kwargs)

        def execute(graph: bool, original: Any, given: Any, *args: Any, **kwargs: Any) -> Any:
            decode, chunked = given.forward_mode.is_decode(), batches[0].chunked_req
            ends = given.seq_lens.cpu().numpy().astype(np.int64)
            starts = ends - (1 if decode else np.array(given.extend_seq_lens_cpu))
            names = [request.rid for request in batches[0].reqs]
            unfinished = None if decode or chunked is None else chunked.rid
            before(Pass(names, starts, ends, unfinished, decode, graph))
            result = original(given, *args, **kwargs)
            after()
            return result

        compat.wrap(self.scheduler, "run_batch", run_batch)
        for runner in self.runner.eager_runner, *self._graphs:
            compat.wrap(runner, "execute", partial(execute, runner in self._graphs))

    def instead_of_drawing(self, draw: Callable[[Tensor], Tensor]) -> None:
        """`draw(logits)` chooses the tokens whose logprobs SGLang then returns."""
        drawn: list[Tensor] = []

        def sample(original: Any, output: Any, *args: Any, **kwargs: Any) -> Tensor:
            drawn[:] = [draw(output.next_token_logits)]
            return original(output, *args, **kwargs)

        def gather(original: Any, logprobs: Tensor, tops: Any, ids: Any, tokens: Tensor) -> Any:
            return original(logprobs, tops, ids, tokens.copy_(drawn[0]))

        compat.wrap(self.runner.sampler, "forward", sample)
        compat.wrap(self.runner.sampler.output_logprob_processor, "compute_logprobs", gather)

    def on_prompt_logits(self, listener: Callable[[slice, Tensor], None]) -> None:
        def forward(original: Any, **arguments: Any) -> Any:
            return compat.watch_prompt_logits(original, listener, **arguments)

        compat.wrap(self.runner.model.logits_processor.input_logprob_processor, "forward", forward)

    @contextmanager
    def limited(self, requests: int, rows: int | None, graphs: bool) -> Iterator[None]:
        with ExitStack() as stack:
            for name, most in ("max_running_requests", requests), ("chunked_prefill_size", rows):
                if most:
                    least = min(most, getattr(self.scheduler, name))
                    stack.enter_context(compat.patched(self.scheduler, name, least))
            for runner in () if graphs else self._graphs:
                stack.enter_context(compat.patched(runner, "can_run_graph", lambda _: False))
            yield

    @contextmanager
    def at_most_tokens(self, count: int) -> Iterator[None]:
        """Hold the rest of the KV pool, as other requests would."""
        pool = self.scheduler.token_to_kv_pool_allocator
        spare = pool.available_size() - max(0, count - (pool.size - pool.available_size()))
        held = pool.alloc(spare // pool.page_size * pool.page_size)
        # When it is idle, SGLang would take them for a leak.
        with compat.patched(self.scheduler, "on_idle", lambda: None):
            yield
        pool.free(held)

    @contextmanager
    def updating_weights(self) -> Iterator[None]:
        updater = self.scheduler.weight_updater
        _check(updater.begin_weight_update(io_struct.BeginWeightUpdateReqInput()))
        yield
        _check(updater.end_weight_update(io_struct.EndWeightUpdateReqInput()))

    def write_weight(self, name: str, tensor: Tensor) -> None:
        done, message = self.runner.weight_updater.update_weights_from_tensor([(name, tensor)])
        if not done:
            raise RuntimeError(f"SGLang did not take {name}: {message}")


def _check(answer: Any) -> None:
    if not answer.success:
        raise RuntimeError(f"SGLang refused a weight update: {answer.message}")
