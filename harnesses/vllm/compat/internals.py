"""The scheduler and the model runner of an `LLMEngine` that runs in this process."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from harnesses.vllm.compat.samplers import sampler_of
from harnesses.vllm.compat.seams import patched, wrap


@dataclass(frozen=True)
class Pass:
    """The forward pass that the model runner is about to make, with an entry for each request."""

    names: list[str]
    starts: NDArray[np.int64]  # The position of its first row.
    ends: NDArray[np.int64]
    known: NDArray[np.int64]  # The tokens that it came with: after preemption, generated ones too.
    admitted: dict[str, int]  # The requests that start or resume here, and their cached tokens.
    padded_rows: int
    graph: bool


class Internals(ABC):
    def __init__(self, scheduler: Any, runner: Any) -> None:
        self.scheduler, self.runner, self.sampler = scheduler, runner, sampler_of(runner)

    @abstractmethod
    def before_each_pass(self, listener: Callable[[Pass], None]) -> None: ...

    @abstractmethod
    def without_graphs(self) -> AbstractContextManager: ...

    @abstractmethod
    def watching_prompts(self, listener: Callable[[int, Tensor], None]) -> AbstractContextManager:
        """`listener(first row, logits)` sees the rows of a pass that give prompt logprobs."""

    def after_each_pass(self, listener: Callable[[], None]) -> None:
        def sample_tokens(original: Any, *args: Any, **kwargs: Any) -> Any:
            listener()
            return original(*args, **kwargs)

        wrap(self.runner, "sample_tokens", sample_tokens)

    def at_most_requests(self, count: int) -> AbstractContextManager:
        newer = hasattr(self.scheduler, "max_num_active_reqs")
        name = "max_num_active_reqs" if newer else "max_num_running_reqs"
        return patched(self.scheduler, name, min(count, getattr(self.scheduler, name)))

    def at_most_rows(self, count: int) -> AbstractContextManager:
        count = min(count, self.scheduler.max_num_scheduled_tokens)
        return patched(self.scheduler, "max_num_scheduled_tokens", count)

    def cache_groups(self) -> tuple[int, int]:
        """Of attention layers, and of recurrent ones. Each group takes blocks of its own."""
        managers = self.scheduler.kv_cache_manager.coordinator.single_type_managers
        recurrent = sum(type(it).__name__ == "MambaManager" for it in managers)
        return len(managers) - recurrent, recurrent

    @contextmanager
    def at_most_blocks(self, count: int) -> Iterator[None]:
        """Hold the rest of the cache, as other requests would."""
        pool = self.scheduler.kv_cache_manager.block_pool
        held = pool.get_new_blocks(max(0, pool.get_num_free_blocks() - count))
        try:
            yield
        finally:
            pool.free_blocks(held)
