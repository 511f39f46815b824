"""The values between a decoder's operators, named alike for every engine and layout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from harnesses.models.architecture import expert_count, head_size
from harnesses.models.hybrid import is_hybrid
from harnesses.tracing.hybrid import layer_steps


@dataclass(frozen=True)
class Point:
    layer: int  # The final norm and what follows it count as one more layer.
    name: str
    operator: str  # The one that makes it.
    reads: tuple[int, ...]  # That operator's inputs, as indices of earlier points.
    # Its width, if tensor parallelism cuts its columns. Otherwise it is as wide as the model, and
    # sequence parallelism may cut its rows.
    columns: int | None


@dataclass(frozen=True)
class Site:
    """The points that a module's arguments and results are, in order.

    "qkv", "grouped_qkv", "gate_up" and Mamba's "projected" are fused results, and "route" is all of
    a router's. The inputs count only in a call with just that many tensors.
    """

    inputs: tuple[str | None, ...] = ()
    outputs: tuple[str, ...] = ()
    rerun: bool = True  # On one rank, calling it again with other rows is safe and meaningful.
    needs: str | None = None  # A module without this attribute is an identity, and has no outputs.
    # Asked of its parent: whether its first two dimensions are the other way round in this pass.
    transposed: Callable[[Any], bool] | None = None


def model_points(config: Any) -> list[Point]:
    """Each point comes after all that it depends on."""
    points: list[Point] = []
    latest: dict[str, int] = {}

    def add(name: str, operator: str, reads: str, columns: int | None = None) -> None:
        inputs = tuple(latest[read] for read in reads.split())
        points.append(Point(layer, name, operator, inputs, columns))
        latest[name] = len(points) - 1

    queries = config.num_attention_heads * head_size(config)
    keys = config.num_key_value_heads * head_size(config)
    stream = ""
    for layer in range(config.num_hidden_layers + 1):
        add("input", "residual" if layer else "embedding", stream)
        if layer == config.num_hidden_layers:
            break
        if is_hybrid(config):
            for step in layer_steps(config, layer):
                add(*step)
            stream = f"input {points[-1].name}"
            continue
        add("attention_norm", "rms_norm", "input")
        for name, columns in ("q", queries), ("k", keys), ("v", keys):
            add(name, "linear", "attention_norm", columns)
        normed = "_norm" if config.model_type.startswith("qwen3") else ""
        if normed:
            add("q_norm", "rms_norm", "q", queries)
            add("k_norm", "rms_norm", "k", keys)
        add("q_rope", "rope", f"q{normed}", queries)
        add("k_rope", "rope", f"k{normed}", keys)
        add("attention", "attention", "q_rope k_rope v", queries)
        add("o", "row_parallel_linear", "attention")
        add("residual", "residual", "input o")
        add("mlp_norm", "rms_norm", "residual")
        if has_experts(config, layer):
            add("route", "route", "mlp_norm")
            add("expert_up", "grouped_linear", "mlp_norm route")
            add("expert_activation", "swiglu", "expert_up route")
            add("expert_down", "grouped_linear", "expert_activation")
            add("moe", "combine", "expert_down")
            stream = "residual moe"
        else:
            add("gate", "linear", "mlp_norm", config.intermediate_size)
            add("up", "linear", "mlp_norm", config.intermediate_size)
            add("activation", "swiglu", "gate up", config.intermediate_size)
            add("down", "row_parallel_linear", "activation")
            stream = "residual down"
    add("final_norm", "rms_norm", "input")
    add("logits", "linear", "final_norm")
    add("logprobs", "logprobs", "logits")
    add("processed", "logprobs", "logits")
    return points


def has_experts(config: Any, layer: int) -> bool:
    if not hasattr(config, "num_experts_per_tok"):
        return False
    sparse = (layer + 1) % getattr(config, "decoder_sparse_step", 1) == 0
    return sparse and layer not in (getattr(config, "mlp_only_layers", None) or ())


def expert_shape(config: Any) -> tuple[int, int]:
    """The number of experts, and the inner size of each."""
    return expert_count(config), getattr(config, "moe_intermediate_size", config.intermediate_size)
