"""Switch the invariant kernels on for the vLLM engines that this process builds."""

import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch

from certify.core.spec import DeltaRule, LatentAttention, Mamba2, ModelSpec
from harnesses.kernels import Kernels
from harnesses.limits.releases import naming_seams, untested
from harnesses.models.architecture import spec_of
from harnesses.vllm import compat, inspection, logprobs, refusals

# The blocks that keep a cache of their own, so that vLLM has to build the model with our layers.
OWN_LAYERS: dict[type, str] = {
    Mamba2: "harnesses.vllm.mamba",
    DeltaRule: "harnesses.vllm.delta",
    LatentAttention: "harnesses.vllm.latent",
}


@dataclass
class Arithmetic:
    kernels: Kernels = field(default_factory=Kernels)
    row_slices: int | None = None  # Over all ranks. None is one for each.
    expert_slices: int | None = None
    router_dtype: torch.dtype = torch.float32
    quantise: Callable[[Any], None] = lambda model: None  # Before the model first runs.
    operators: set[str] = field(default_factory=set)  # Those installed on this rank, once loaded.


_arithmetic: Arithmetic


def use(arithmetic: Arithmetic) -> None:
    """Every engine that is built from now on gets these kernels."""
    global _arithmetic
    _arithmetic = arithmetic
    _attach()


@cache
@naming_seams("vllm")
def _attach() -> None:
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    register_backend(AttentionBackendEnum.CUSTOM, "harnesses.vllm.attention.InvariantBackend")
    compat.wrap(EngineArgs, "create_engine_config", _configure)
    compat.use_portable_models()
    compat.around_loading(_loading, **inspection.METHODS)


@naming_seams("vllm")
def _configure(create: Any, arguments: Any, *args: Any, **kwargs: Any) -> Any:
    from vllm.platforms import current_platform

    refusals.check_kernels(arguments)
    arguments.attention_backend = "CUSTOM"
    if arguments.mamba_ssm_cache_dtype == "auto":
        arguments.mamba_ssm_cache_dtype = "float32"
    if current_platform.is_cuda():
        arguments.moe_backend = "triton"  # It never runs, but leaves the weights as they are.
        # CUDA graphs without torch.compile, which is free to round differently.
        os.environ["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "1"
    config = create(arguments, *args, **kwargs)
    _check(config)
    compat.skip_jit_warmup(config)  # It would compile the kernels that we replace.
    return config


@naming_seams("vllm")
def _check(config: Any) -> None:
    refusals.check_config(config, _arithmetic.row_slices, _arithmetic.expert_slices)


@contextmanager
def _loading(runner: Any) -> Iterator[None]:
    _check(runner.vllm_config)  # Again, for a config that no `EngineArgs` made.
    architecture = compat.text_config(runner.vllm_config.model_config)
    spec = spec_of(architecture)
    with naming_seams("vllm"):
        for kind, name in OWN_LAYERS.items():
            if spec.blocks(kind):
                importlib.import_module(name)
    latent = spec.blocks(LatentAttention)
    with compat.building_latent_attention(architecture) if latent else nullcontext():
        yield
    _install(runner, architecture, spec)


@naming_seams("vllm")
def _install(runner: Any, architecture: Any, spec: ModelSpec) -> None:
    from vllm.logger import init_logger

    from harnesses.vllm.layers import Layers

    config, kernels = runner.vllm_config, _arithmetic.kernels
    tp, etp = refusals.splits(config)
    forwards = Layers(
        kernels,
        architecture,
        spec,
        row_slices=_arithmetic.row_slices or tp,
        expert_slices=_arithmetic.expert_slices or etp,
        router_dtype=_arithmetic.router_dtype,
        device=runner.device,
    )
    _arithmetic.operators = forwards.install(compat.text_model(runner))
    _arithmetic.quantise(runner.get_model())
    if sampler := compat.sampler_of(runner):
        logprobs.install(sampler, kernels)
        _arithmetic.operators.add("logprobs")
    logger = init_logger("vllm.certify")
    logger.info("certify's invariant kernels are installed.")
    for note in untested("vllm"):
        logger.warning(note)
