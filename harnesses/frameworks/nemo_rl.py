"""For a subclass of NeMo RL's Megatron policy worker. It has not run inside NeMo RL."""

from collections.abc import Mapping
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from certify.core.maps import find
from harnesses.common.patching import Seams
from harnesses.frameworks.settings import refuse_settings, slices_for
from harnesses.megatron import make_invariant
from harnesses.training import token_logprobs

__all__ = ["switch_on"]

_seams = Seams(lambda: "This NeMo RL", "Call harnesses.training.token_logprobs in its place.")


def switch_on(model: Any, policy: Mapping[str, Any]) -> None:
    """Call it at the end of the worker's `__init__`, with its `model` and its `cfg`."""
    model_utils = import_module("nemo_rl.distributed.model_utils")
    train = import_module("nemo_rl.models.megatron.train")
    for name, function in prepare(model, policy).items():
        _seams.replace(model_utils, name, SimpleNamespace(apply=function))
    _seams.replace(train, "apply_temperature_scaling", scale)


def prepare(model: Any, policy: Mapping[str, Any]) -> dict[str, Any]:
    """Install the kernels, and return what stands in for each of NeMo RL's logprob functions."""

    def setting(key: str, default: Any = None) -> Any:
        found = find(dict(policy), tuple(key.split(".")))
        return default if found is None else found

    scaled = setting("generation.temperature", 1) != 1
    gaps = {
        "Set policy.generation.backend=vllm.": setting("generation.backend") != "vllm",
        "Set policy.generation.top_p=1 and top_k=null.": setting("generation.top_p", 1) < 1
        or setting("generation.top_k", 0) > 0,
        "Set policy.generation.vllm_cfg.logprobs_mode=processed_logprobs.": scaled
        and setting("generation.vllm_cfg.logprobs_mode") != "processed_logprobs",
        "Set policy.megatron_cfg.defer_fp32_logits=false.": scaled
        and setting("megatron_cfg.defer_fp32_logits"),
        "Set policy.megatron_cfg.use_fused_linear_logprobs=false.": setting(
            "megatron_cfg.use_fused_linear_logprobs"
        ),
    }
    refuse_settings("NeMo RL", gaps)
    architecture = AutoConfig.from_pretrained(policy["model_name"])
    tp = setting("generation.vllm_cfg.tensor_parallel_size", 1)
    whole_experts = setting("generation.vllm_cfg.expert_parallel_size", 1) > 1
    make_invariant(model, architecture, **slices_for(tp, 1 if whole_experts else tp))
    return {
        "DistributedLogprob": partial(_logprobs, architecture.vocab_size, 0),
        "ChunkedDistributedLogprob": partial(_logprobs, architecture.vocab_size, 1),
    }


def scale(logits: Tensor, sampling: Any) -> Tensor:
    """In place, by a true division. On CUDA, NeMo RL's own multiplies by the reciprocal."""
    if sampling is None or sampling.temperature == 1:
        return logits
    return logits.div_(logits.new_full((1,), sampling.temperature, dtype=torch.float32))


def _logprobs(vocabulary: int, place: int, logits: Tensor, tokens: Tensor, *rest: Any) -> Tensor:
    """After the bounds of this rank's ids come the chunk size, if any, and the TP group."""
    return token_logprobs(logits, tokens, group=rest[2 + place], vocabulary=vocabulary)[0]
