"""What we rely on inside vLLM beyond its plugin interfaces, each checked before it is used.

Importing this module does not import vLLM, which reads its environment when it is imported.
"""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from certify.protocol import UsageError
from harnesses.common.patching import Seams
from harnesses.limits.vllm import CURRENT, OLDER, version

_seams = Seams(lambda: f"vLLM {version()}", f"Install the official wheel of {CURRENT}.")
require, replace, wrap, patched = _seams.require, _seams.replace, _seams.wrap, _seams.patched

# A class in a module's ancestry, the kind of module that it makes, and the attributes that we read.
MODULE_KINDS = {
    "RowParallelLinear": ("row_parallel_linear", ("weight", "bias", "tp_size", "return_bias")),
    "LinearBase": ("linear", ("weight", "bias", "return_bias")),
    "ParallelLMHead": ("head", ("weight", "quant_method")),
    "RMSNorm": ("rms_norm", ("weight", "variance_epsilon")),
    "SiluAndMul": ("swiglu", ()),
    "Attention": ("attention", ("impl",)),
    "MambaMixer2": ("mamba", ("in_proj", "conv1d", "A", "D", "dt_bias", "norm", "out_proj")),
}
# Each model has classes of its own for these kinds, so they are known by their children.
BLOCK_KINDS = {"mixture": {"gate", "experts"}, "squared_relu": {"up_proj", "down_proj", "act_fn"}}


def check_model_runner(config: Any) -> None:
    if not getattr(config, "use_v2_model_runner", True):
        raise UsageError(
            f"vLLM {version()} would use its first model runner here, which certify cannot step. "
            "Set generation.options.env.VLLM_USE_V2_MODEL_RUNNER=1."
        )


def module_kind(module: torch.nn.Module) -> str | None:
    ancestry = {base.__name__ for base in type(module).__mro__}
    for name, (kind, attributes) in MODULE_KINDS.items():
        if name in ancestry:
            require(module, *attributes)
            return kind
    children = {name for name, _ in module.named_children()}
    if "gate_proj" in children:  # A gated MLP from Transformers, which has the same three.
        return None
    return next((kind for kind, names in BLOCK_KINDS.items() if names <= children), None)


def normalises_heads(module: torch.nn.Module) -> bool:
    """Whether it is Qwen3's attention, with a norm on each query and key."""
    qwen3 = type(module).__name__ in ("Qwen3Attention", "Qwen3MoeAttention")
    if found := qwen3 and hasattr(module, "q_norm"):
        require(module, "k_norm", "q_size", "kv_size", "attn", "o_proj")
    return found


def routed_experts(block: Any) -> Any:
    """The owner of a mixture's `w13_weight`, `w2_weight` and `expert_map`."""
    require(block.experts, "routed_experts", "router")
    require(block.experts.routed_experts, "w13_weight", "w2_weight", "expert_map")
    return block.experts.routed_experts


def local_experts(block: Any) -> list[int]:
    """The ids of the experts on this rank, in the order of its weights."""
    experts = routed_experts(block)
    if experts.expert_map is None:
        return list(range(len(experts.w2_weight)))
    return (experts.expert_map[: len(block.gate.weight)] >= 0).nonzero()[:, 0].tolist()


def backends(network: Any) -> dict[str, str]:
    """The implementations that vLLM chose for a model."""
    found = {"model_class": type(network).__name__}
    for module in network.modules():
        kind = module_kind(module)
        if kind == "attention":
            found["attention_backend"] = module.attn_backend.__name__
        elif kind == "mixture":
            method = routed_experts(module).quant_method
            require(method, "unquantized_backend")
            found["moe_backend"] = method.unquantized_backend.name
    return found


def around_loading(
    before: Callable[[Any], None], after: Callable[[Any], None], **methods: Callable[[Any], Any]
) -> None:
    """Call these with each worker's model runner, before it builds its model and once loaded.

    `methods` take the runner too, and an engine's `collective_rpc` reaches them by name.
    """
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    def init_device(original: Any, wrapper: Any) -> None:
        original(wrapper)
        runner = wrapper.worker.model_runner
        for name, method in methods.items():
            setattr(wrapper.worker, name, partial(method, runner))

        def load_model(load: Any, *args: Any, **kwargs: Any) -> None:
            before(runner)
            load(*args, **kwargs)
            after(runner)

        wrap(runner, "load_model", load_model)

    wrap(WorkerWrapperBase, "init_device", init_device)


def logprob_module(device: torch.device) -> Any:
    """Where the sampler's and the prompts' logprobs come from: `compute_token_logprobs`."""
    name = "cpu.logprob" if device.type == "cpu" else "gpu.sample.logprob"
    module = importlib.import_module(f"vllm.v1.worker.{name}")
    require(module, "compute_token_logprobs")
    return module


def logprob_users(device: torch.device) -> list[Any]:
    """That module, and those that copied the name from it, as a GPU's prompt logprobs do.

    vLLM's GPU runner also runs on a CPU. A module that is imported later copies what it finds.
    """
    found = logprob_module(device)
    loaded = (it for name, it in [*sys.modules.items()] if name.startswith("vllm.v1.worker."))
    return [found, *(it for it in loaded if "compute_token_logprobs" in vars(it))]


def inspect_models_in_process() -> None:
    """vLLM imports itself again in a subprocess only to keep CUDA out of the one that forks."""
    from vllm.model_executor.models import registry

    replace(registry, "_run_in_subprocess", lambda function: function())


def skip_foreign_warmup() -> None:
    """0.26.0 imports all of MiniMax M3, and its kernels' packages, to warm up any other model."""
    if version() == OLDER:
        skipped: Any = ModuleType("vllm.model_executor.warmup.minimax_m3_msa_warmup")
        skipped.minimax_m3_msa_warmup = lambda worker: None
        sys.modules[skipped.__name__] = skipped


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


class Internals:
    """The scheduler and the model runner of an `LLMEngine` that runs in this process."""

    def __init__(self, engine: Any) -> None:
        self.scheduler = engine.engine_core.engine_core.scheduler
        self.runner = engine.model_executor.driver_worker.worker.model_runner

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

    def after_each_pass(self, listener: Callable[[], None]) -> None:
        def sample_tokens(original: Any, *args: Any, **kwargs: Any) -> Any:
            listener()
            return original(*args, **kwargs)

        wrap(self.runner, "sample_tokens", sample_tokens)

    def instead_of_drawing(self, draw: Callable[..., torch.Tensor]) -> None:
        """`draw(logits, processed logits)` chooses the tokens whose logprobs vLLM then returns."""

        def sample(original: Any, logits: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            _, processed = original(logits, *args, **kwargs)
            return draw(logits, processed), processed

        if self.runner.sampler is not None:  # Only the last pipeline stage has one.
            wrap(self.runner.sampler, "sample", sample)

    def at_most_requests(self, count: int) -> AbstractContextManager:
        name = "max_num_running_reqs" if version() == OLDER else "max_num_active_reqs"
        return patched(self.scheduler, name, min(count, getattr(self.scheduler, name)))

    def at_most_rows(self, count: int) -> AbstractContextManager:
        count = min(count, self.scheduler.max_num_scheduled_tokens)
        return patched(self.scheduler, "max_num_scheduled_tokens", count)

    def mamba_groups(self) -> int:
        """The blocks that each request holds for its Mamba states, whatever its length."""
        cache = self.scheduler.kv_cache_config
        if not cache.has_mamba_layers:
            return 0
        return sum(it.manager_cls.__name__ == "MambaManager" for it in cache.kv_cache_groups)

    @contextmanager
    def at_most_blocks(self, count: int) -> Iterator[None]:
        """Hold the rest of the cache, as other requests would."""
        pool = self.scheduler.kv_cache_manager.block_pool
        held = pool.get_new_blocks(max(0, pool.get_num_free_blocks() - count))
        try:
            yield
        finally:
            pool.free_blocks(held)

    def without_graphs(self) -> AbstractContextManager:
        return patched(self.runner.cudagraph_manager, "_graphs_captured", False)
