"""The models and layouts that `engine: megatron` can run."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from math import gcd
from typing import Any

from certify.core.spec import Attention, LatentAttention, Mamba2, ModelSpec
from certify.protocol import Setup, UsageError
from harnesses.limits.models import check_invariant, check_tensor_parallel, gaps, layer_names

# Megatron's Llama 3 scaling has these built in.
LLAMA3_ROPE = {
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 8192,
}
# Options under which Megatron would need its own Mamba kernels, and the value that we cover.
INVARIANT_OPTIONS = {"prefix_caching_mamba_gb": None, "mamba_replay_ssm": False}
# Of `ModelSpec.needs`, under `invariant`. Megatron-Core has no layer with norms after its blocks.
TRAINS_ONLY = ("latent attention", "the delta rule")
COVERS = (
    *TRAINS_ONLY,
    "norms with an offset",
    "scaled attention",
    "attention sinks",
    "gated attention",
    "clamped SwiGLU",
    "biased experts",
    "a gated shared expert",
    "latent experts",
)


def check_blocks(setup: Setup) -> None:
    role, side, spec = setup.role, setup.side, setup.model.spec
    spec.require_blocks(f"{role}.engine=megatron")
    if invariant := side.stack == "invariant":
        check_invariant(spec, spec.needs)
    biased = bool(spec.moe and spec.moe.bias)  # Megatron has one switch for all linears.
    variants: dict[str, Any] = {
        "constant multipliers": spec.multipliers,
        "stacked experts": spec.names.stacked_experts,
        "attention_bias": spec.attention.output_bias and not biased,
        "biased experts without attention_bias": biased and not spec.attention.output_bias,
        "mlp_bias": spec.mlp and spec.mlp.bias,
    }
    if not invariant:
        variants |= {
            "sliding-window attention": spec.windows,
            "partial RoPE": spec.rope and spec.rope.fraction != 1,
            "routing by groups of experts": spec.moe and spec.moe.grouping,
        }
    if (rope := spec.rope) and not invariant and rope.kind != "default":
        built_in = rope.kind == "llama3" and LLAMA3_ROPE.items() <= rope.scaling.items()
        variants[f"RoPE of type {rope.kind!r}"] = not built_in
    missing = gaps(spec, COVERS * invariant) + [
        name for name, present in variants.items() if present
    ]
    if missing:
        ours = spec.needs and not invariant and not gaps(spec, COVERS)
        instead = f"{role}.stack=invariant, or " if ours else ""
        raise UsageError(
            f"{setup.model.name} uses {' and '.join(missing)}, which engine=megatron does not "
            f"load under stack={side.stack}. Use {instead}{role}.engine=transformers."
        )
    if role == "generation":
        check_trains_only(spec, "Use generation.engine=vllm or transformers.")
    check_tensor_parallel(f"{role}.layout.tp", side.layout.tp, spec)
    if spec.mamba:
        _check_mamba(setup)
    if spec.delta and spec.delta.key_heads % (ranks := side.layout.tp * side.layout.cp):
        raise UsageError(
            f"{role}.layout has tp × cp = {ranks}, and Megatron cannot deal the delta rule's "
            f"{spec.delta.key_heads} key heads to that many ranks. Use a divisor."
        )
    if biased and side.layout.etp > 1:
        raise UsageError(
            f"Megatron cannot cut biased experts. Set {role}.layout.etp=1, and use ep."
        )


def check_trains_only(spec: ModelSpec, remedy: str) -> None:
    for need in set(spec.needs).intersection(TRAINS_ONLY):
        raise UsageError(
            f"The invariant stack has no cache for {need} in Megatron, which can only train this "
            f"model. {remedy}"
        )


def _check_mamba(setup: Setup) -> None:
    role, side = setup.role, setup.side
    if role == "generation":
        _check_stages(side, setup.model.spec)
    block, ranks = setup.model.spec.blocks(Mamba2)[0], side.layout.tp * side.layout.cp
    if block.heads % ranks or (block.groups % ranks and ranks % block.groups):
        raise UsageError(
            f"{role}.layout has tp × cp = {ranks}, and Megatron cannot deal {block.heads} Mamba "
            f"heads in {block.groups} groups to that many ranks. Use a divisor of the groups."
        )
    covered: dict[str, Any] = {"mamba_inference_state_config": None}
    if side.stack == "invariant":
        covered |= INVARIANT_OPTIONS
    for key, value in covered.items():
        if side.engine_options.get(key, value) != value:
            raise UsageError(f"{role}.options.{key} is not supported with a hybrid. Remove it.")


def _check_stages(side: Any, spec: ModelSpec) -> None:
    """The dynamic engine refuses a pipeline stage that has Mamba layers but no attention."""
    ends = (f"num_layers_in_{end}_pipeline_stage" for end in ("first", "last"))
    first, last = ([it] if isinstance(it := side.options.get(key), int) else [] for key in ends)
    others = max(1, side.layout.pp - len(first + last))
    sizes = first + [(len(spec.layers) - sum(first + last)) // others] * others + last
    for start, stop in pairwise(accumulate(sizes, initial=0)):
        kinds = {type(block) for layer in spec.layers[start:stop] for block in layer}
        if Mamba2 in kinds and Attention not in kinds:
            stage = layer_names(spec, slice(start, stop))
            raise UsageError(
                f"generation.layout.pp={side.layout.pp} leaves a stage with the layers {stage}, "
                "and Megatron cannot generate without attention in it. Use fewer stages."
            )


def check_layout(setup: Setup) -> None:
    layout, key, spec = setup.side.layout, f"{setup.role}.layout", setup.model.spec
    heads, kv_heads = spec.attention.heads, spec.attention.kv_heads
    experts, width = spec.experts, spec.mlp.width if spec.mlp else 0
    if not experts and layout.ep * layout.etp > 1:
        raise UsageError(f"{setup.model.name} has no experts. Set {key}.ep and {key}.etp to 1.")
    if layout.sequence_parallel and layout.tp == 1:
        raise UsageError(f"{key}.sequence_parallel needs {key}.tp above 1.")

    def fits_heads(tp: int) -> bool:
        return heads % tp == width % tp == 0 and 0 in (kv_heads % tp, tp % kv_heads)

    split = f"{heads} heads, {kv_heads} key heads" + f" and MLP width of {width}" * bool(width)
    rules: list[tuple[str, str, Callable[[int], bool]]] = [("tp", split, fits_heads)]
    sizes = {"ep": (experts, "experts")}
    if isinstance(block := spec.attention, LatentAttention):
        latents = gcd(block.query_rank or 0, block.latent + block.rope_size)
        rules.append(("tp", "latents of attention", partial(_divides, latents)))
    if spec.moe:
        sizes["etp"] = spec.moe.width, "channels in each expert"
    if not any("pipeline" in option for option in setup.side.engine_options):
        sizes["pp"] = len(spec.layers), "layers"
    rules += [(name, f"{n} {what}", partial(_divides, n)) for name, (n, what) in sizes.items()]
    for name, what, fits in rules:
        if not fits(size := getattr(layout, name)):
            valid = [str(other) for other in range(1, 65) if fits(other)]
            raise UsageError(
                f"{key}.{name}={size} does not divide the model's {what}. Use {', '.join(valid)}."
            )
    ranks = setup.rank.count
    if any(ranks % (it * layout.pp) for it in (layout.tp * layout.cp, layout.ep * layout.etp)):
        raise UsageError(
            f"{key} does not divide its {ranks} ranks. Use a number of ranks that is a multiple "
            "of both tp × cp × pp and ep × etp × pp."
        )


def _divides(whole: int, part: int) -> bool:
    return whole % part == 0
