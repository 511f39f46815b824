"""The samplers of vLLM's two model runners: where they truncate, draw and normalise."""

import importlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from certify.protocol import UsageError
from harnesses.common.forwards import Invariant, is_replaced
from harnesses.vllm.compat.seams import has_module, patched, replace, require, wrap

Draw = Callable[[Tensor, Tensor], Tensor]  # From raw and processed logits, to tokens.
Normalise = Callable[[Tensor, Tensor], Tensor]  # From logits and [rows, n] tokens, to logprobs.
Truncate = Callable[[Tensor, list[Any]], Tensor]  # With each row's `SamplingParams`, or None.


def is_v1(runner: Any) -> bool:
    return not hasattr(runner, "req_states")


def sampler_of(runner: Any) -> "Sampler | None":
    """Only the last pipeline stage samples."""
    from vllm.distributed import get_pp_group

    if not get_pp_group().is_last_rank:
        return None
    return SamplerV1(runner) if is_v1(runner) else SamplerV2(runner)


class Sampler(ABC):
    def __init__(self, runner: Any) -> None:
        self.runner, self.own = runner, runner.sampler

    @abstractmethod
    def logprobs(self, logits: Tensor, tokens: Tensor) -> Tensor:
        """By the function that the engine's outputs come from."""

    @abstractmethod
    def instead_of_drawing(self, draw: Draw) -> None:
        """`draw` chooses the tokens whose logprobs vLLM then returns."""

    @abstractmethod
    def install(self, truncate: Truncate, normalise: Normalise) -> None:
        """For samples and prompts. The temperature becomes a true division in float32."""

    @abstractmethod
    def is_installed(self) -> bool: ...


class SamplerV2(Sampler):
    def logprobs(self, logits: Tensor, tokens: Tensor) -> Tensor:
        return self._normaliser().compute_token_logprobs(logits, tokens[:, None])[:, 0]

    def instead_of_drawing(self, draw: Draw) -> None:
        def sample(original: Any, logits: Tensor, *args: Any, **kwargs: Any) -> Any:
            _, processed = original(logits.clone(), *args, **kwargs)  # Some process in place.
            return draw(logits, processed), processed

        wrap(self.own, "sample", sample)

    def install(self, truncate: Truncate, normalise: Normalise) -> None:
        states = self.own.sampling_states
        given: dict[int, Any] = {}  # By request slot: vLLM's own top_p is rounded to float32.

        def add_request(original: Any, slot: int, params: Any) -> Any:
            given[slot] = params
            return original(slot, params)

        def apply_temperature(logits: Tensor, rows: Tensor, slots: Any) -> None:
            """vLLM's Triton kernel approximates the division. Zero stands for greedy."""
            temperatures = getattr(states.temperature, "gpu", states.temperature)[rows, None]
            logits /= temperatures.masked_fill(temperatures == 0, 1)

        def process(original: Any, logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            slots = next(it for it in args if isinstance(it, np.ndarray))
            params = [given.get(slot) for slot in slots.tolist()]
            if any(it and it.temperature not in (0, 1) for it in params):
                logits = logits.float()  # Some releases would divide in the model's dtype.
            return truncate(original(logits, *args, **kwargs), params)

        def no_limits(original: Any, *args: Any) -> tuple[Any, ...]:
            """That also keeps vLLM from its fused sampler."""
            return (None,) * len(original(*args))

        wrap(states, "add_request", add_request)
        replace(states, "apply_temperature", Invariant(apply_temperature))
        wrap(self.own, "apply_sampling_params", process)
        wrap(states, "get_top_k_top_p", no_limits)
        for module in self._normalisers():
            replace(module, "compute_token_logprobs", Invariant(normalise))

    def is_installed(self) -> bool:
        return is_replaced(self.own.sampling_states, "apply_temperature") and all(
            is_replaced(module, "compute_token_logprobs") for module in self._normalisers()
        )

    def _normaliser(self) -> Any:
        """The module of `compute_token_logprobs`."""
        name = "vllm.v1.worker.cpu.logprob"
        if self.runner.device.type != "cpu" or not has_module(name):
            name = "vllm.v1.worker.gpu.sample.logprob"
        require(found := importlib.import_module(name), "compute_token_logprobs")
        return found

    def _normalisers(self) -> list[Any]:
        """It, and those that copied the name from it. One imported later copies what it finds."""
        found = self._normaliser()
        loaded = (it for name, it in [*sys.modules.items()] if name.startswith("vllm.v1.worker."))
        return [found, *(it for it in loaded if "compute_token_logprobs" in vars(it))]


class SamplerV1(Sampler):
    """It normalises the whole vocabulary, and then gathers. Ours leaves logits until it gathers."""

    def logprobs(self, logits: Tensor, tokens: Tensor) -> Tensor:
        return self.own.gather_logprobs(self.own.compute_logprobs(logits), 0, tokens).logprobs[:, 0]

    def instead_of_drawing(self, draw: Draw) -> None:
        random, raw = self.own.topk_topp_sampler, list[Tensor]()

        def forward(original: Any, logits: Tensor, *args: Any, **kwargs: Any) -> Any:
            raw[:] = [logits.clone()]
            return original(logits, *args, **kwargs)

        def sample(original: Any, logits: Tensor, *args: Any) -> Any:
            with patched(random, "logprobs_mode", "processed_logits"):
                _, processed = original(logits.clone(), *args)
            return draw(raw[0], processed), original(logits, *args)[1]

        wrap(self.own, "forward", forward)
        wrap(random, "forward", sample)

    def install(self, truncate: Truncate, normalise: Normalise) -> None:
        runner, random = self.runner, self.own.topk_topp_sampler
        if (mode := self.own.logprobs_mode).endswith("logits"):
            raise UsageError(
                f"The invariant stack does not cover logprobs_mode={mode} in vLLM's V1 model "
                "runner. Use raw_logprobs or processed_logprobs."
            )

        def sample(original: Any, logits: Tensor, generators: Any, *limits: Any) -> Any:
            params = [runner.requests[name].sampling_params for name in runner.input_batch.req_ids]
            return original(truncate(logits, params), generators, None, None)

        def gather(original: Any, logits: Tensor, *args: Any, **kwargs: Any) -> Any:
            """Logits rank tokens as their logprobs do. vLLM pads a short row with -inf."""
            found = original(logits, *args, **kwargs)
            logprobs = normalise(logits, found.logprob_token_ids.long())
            return found._replace(logprobs=logprobs.where(found.logprobs != -torch.inf, -torch.inf))

        replace(self.own, "compute_logprobs", Invariant(_widened))
        replace(random, "logprobs_mode", mode.replace("logprobs", "logits"))
        wrap(random, "forward", sample)
        for name in self._GATHERS:
            require(self.own, name)
            setattr(self.own, name, Invariant(gather, getattr(self.own, name)))

    def is_installed(self) -> bool:
        return all(is_replaced(self.own, name) for name in ("compute_logprobs", *self._GATHERS))

    _GATHERS = "gather_logprobs", "gather_specific_token_logprobs"


def _widened(logits: Tensor) -> Tensor:
    return logits.to(torch.float32, copy=True)
