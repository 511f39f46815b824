"""The models and layouts that `engine: megatron` can run."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from certify.protocol import Setup, UsageError
from harnesses.models import hybrid
from harnesses.models.architecture import check_invariant, expert_count

MODEL_TYPES = ("llama", "qwen2", "qwen3", "qwen3_moe", hybrid.MODEL_TYPE)
# Megatron's Llama 3 scaling has these built in.
LLAMA3_ROPE = {
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 8192,
}
# Options under which Megatron would need its own Mamba kernels, and the value that we cover.
INVARIANT_OPTIONS = {"prefix_caching_mamba_gb": None, "mamba_replay_ssm": False}


def check_architecture(setup: Setup, architecture: Any) -> None:
    (_check_hybrid if hybrid.is_hybrid(architecture) else _check_transformer)(setup, architecture)


def _check_transformer(setup: Setup, architecture: Any) -> None:
    kind, rope = architecture.model_type, architecture.rope_parameters
    if kind not in MODEL_TYPES:
        raise UsageError(
            f"{setup.model.name} has model_type {kind!r}, which engine=megatron does not load. "
            f"Use one of {', '.join(MODEL_TYPES)}, or {setup.role}.engine=transformers."
        )
    invariant = setup.side.stack == "invariant"
    llama3 = rope["rope_type"] == "llama3" and LLAMA3_ROPE.items() <= rope.items()
    gaps = {
        "attention_bias": getattr(architecture, "attention_bias", False),
        "mlp_bias": getattr(architecture, "mlp_bias", False),
        f"the activation {architecture.hidden_act!r}": architecture.hidden_act != "silu",
        "sliding-window attention": getattr(architecture, "use_sliding_window", False),
        "attention dropout": architecture.attention_dropout,
        "partial RoPE": rope.get("partial_rotary_factor", 1.0) != 1.0,
        f"RoPE of type {rope['rope_type']!r}": not (
            invariant or llama3 or rope["rope_type"] == "default"
        ),
    }
    if missing := [gap for gap, present in gaps.items() if present]:
        raise UsageError(
            f"{setup.model.name} uses {' and '.join(missing)}, which engine=megatron does not "
            f"load under stack={setup.side.stack}. Use {setup.role}.engine=transformers."
        )
    if invariant:
        check_invariant(architecture)


def _check_hybrid(setup: Setup, architecture: Any) -> None:
    role, side = setup.role, setup.side
    hybrid.check_tensor_parallel(f"{role}.layout.tp", side.layout.tp, architecture)
    if role == "generation":
        _check_stages(side, architecture.hybrid_override_pattern)
    covered: dict[str, Any] = {"mamba_inference_state_config": None}
    if side.stack == "invariant":
        check_invariant(architecture)
        covered |= INVARIANT_OPTIONS
    for key, value in covered.items():
        if side.engine_options.get(key, value) != value:
            raise UsageError(f"{role}.options.{key} is not supported with a hybrid. Remove it.")


def _check_stages(side: Any, pattern: str) -> None:
    """The dynamic engine refuses a pipeline stage that has Mamba layers but no attention."""
    ends = (f"num_layers_in_{end}_pipeline_stage" for end in ("first", "last"))
    first, last = ([it] if isinstance(it := side.options.get(key), int) else [] for key in ends)
    others = max(1, side.layout.pp - len(first + last))
    sizes = first + [(len(pattern) - sum(first + last)) // others] * others + last
    for start, stop in pairwise(accumulate(sizes, initial=0)):
        if hybrid.MAMBA in (stage := pattern[start:stop]) and hybrid.ATTENTION not in stage:
            raise UsageError(
                f"generation.layout.pp={side.layout.pp} leaves a stage with the layers {stage}, "
                "and Megatron cannot generate without attention in it. Use fewer stages."
            )


def check_layout(setup: Setup, architecture: Any) -> None:
    layout, key = setup.side.layout, f"{setup.role}.layout"
    heads, kv_heads = architecture.num_attention_heads, architecture.num_key_value_heads
    experts, width = expert_count(architecture), architecture.intermediate_size
    if not experts and layout.ep * layout.etp > 1:
        raise UsageError(f"{setup.model.name} has no experts. Set {key}.ep and {key}.etp to 1.")
    if layout.sequence_parallel and layout.tp == 1:
        raise UsageError(f"{key}.sequence_parallel needs {key}.tp above 1.")

    def fits_heads(tp: int) -> bool:
        return heads % tp == width % tp == 0 and 0 in (kv_heads % tp, tp % kv_heads)

    rules: list[tuple[str, str, Callable[[int], bool]]] = [
        ("tp", f"{heads} heads, {kv_heads} key heads and MLP width of {width}", fits_heads)
    ]
    sizes = {"ep": (experts, "experts")}
    if experts:
        sizes["etp"] = architecture.moe_intermediate_size, "channels in each expert"
    if not any("pipeline" in option for option in setup.side.engine_options):
        sizes["pp"] = architecture.num_hidden_layers, "layers"
    rules += [(name, f"{n} {what}", partial(_divides, n)) for name, (n, what) in sizes.items()]
    for name, what, fits in rules:
        if not fits(size := getattr(layout, name)):
            valid = [str(other) for other in range(1, 65) if fits(other)]
            raise UsageError(
                f"{key}.{name}={size} does not divide the model's {what}. Use {', '.join(valid)}."
            )
    ranks = setup.rank.count
    if ranks % (layout.tp * layout.pp) or ranks % (layout.ep * layout.etp * layout.pp):
        raise UsageError(
            f"{key} does not divide its {ranks} ranks. Use a number of ranks that is a multiple "
            "of both tp × pp and ep × etp × pp."
        )


def _divides(whole: int, part: int) -> bool:
    return whole % part == 0
