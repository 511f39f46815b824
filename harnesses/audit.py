"""Tell whether a model or an engine has the kernels. Importing this imports no engine."""

import importlib
import inspect
import logging
from collections.abc import Awaitable, Generator, Iterable
from typing import Any

# A class in the ancestry of an engine's models, and the module whose `gaps` examines them.
MODELS = {
    "PreTrainedModel": "harnesses.transformers.coverage",
    "LanguageModule": "harnesses.megatron.coverage",
}


def is_invariant(target: Any) -> Any:
    """Whether every layer of `target` would run the invariant kernels now. If not, it logs why.

    `target` is a Transformers or Megatron model, wrapped or not, a list of model chunks, or vLLM's
    `LLM`, `LLMEngine` or `AsyncLLM`. The answer is a bool. For an `AsyncLLM`, await it.
    """
    if not hasattr(target, "collective_rpc"):
        return _verdict(_model_gaps(target))
    from harnesses.vllm.coverage import engine_gaps

    gaps = engine_gaps(target)
    return _Pending(gaps) if inspect.isawaitable(gaps) else _verdict(gaps)


def _model_gaps(target: Any) -> list[str]:
    if isinstance(target, list | tuple):
        gaps = [gap for chunk in target for gap in _model_gaps(chunk)]
        return gaps if target else ["The list holds no model."]
    if not hasattr(target, "named_modules"):
        raise TypeError(
            f"is_invariant got a {type(target).__name__}. Pass a model, a list of model chunks, "
            "or a vLLM engine."
        )
    for module in target.modules():
        for base in type(module).__mro__:
            if base.__name__ in MODELS:
                return list(importlib.import_module(MODELS[base.__name__]).gaps(target))
    return [f"{type(target).__name__} holds no model of Transformers or Megatron."]


def _verdict(gaps: Iterable[str]) -> bool:
    first = next(iter(gaps), None)
    if first is not None:
        logging.getLogger("harnesses").warning("Not invariant: %s", first)
    return first is None


class _Pending:
    """Unlike a coroutine, it cannot pass for a yes."""

    def __init__(self, gaps: Awaitable[list[str]]) -> None:
        self.gaps = gaps

    def __await__(self) -> Generator[Any, None, bool]:
        return _verdict((yield from self.gaps.__await__()))

    def __bool__(self) -> bool:
        raise TypeError("This engine is asynchronous. Use `await is_invariant(engine)`.")
