"""The gated delta rule on Megatron's `GatedDeltaNet`, for training."""

from collections.abc import Iterator
from typing import Any

from megatron.core.transformer import ModuleSpec
from torch import Tensor

from certify.core.spec import DeltaRule, ModelSpec
from harnesses.common.delta import Delta
from harnesses.megatron.compat import delta
from harnesses.megatron.compat.layers import announce_use, is_centred, is_summed
from harnesses.megatron.forwards import Forwards
from harnesses.megatron.mixing import mixed
from harnesses.megatron.shards import Named, Placement, joined, plain, sections

NOTE = (
    "the delta rule's out_norm holds the checkpoint's weight, where a zero-centred one holds it "
    "less 1: such a job must refit before it first generates"
)


def settings(block: DeltaRule) -> dict[str, Any]:
    return {
        "experimental_attention_variant": delta.VARIANT,
        "linear_num_key_heads": block.key_heads,
        "linear_num_value_heads": block.value_heads,
        "linear_key_head_dim": block.key_size,
        "linear_value_head_dim": block.value_size,
        "linear_conv_kernel_dim": block.taps,
    }


def module_spec(attention: Any) -> Any:
    """With the kinds of linear that this spec of attention has."""
    linears = attention.submodules
    parts = delta.Submodules(linears.linear_qkv, delta.OutNorm, linears.linear_proj)
    return ModuleSpec(delta.WithoutKernels, submodules=parts)


def placements(block: DeltaRule, module: Any, tp: Any) -> Iterator[Named]:
    """Each rank has its share of every projection, end to end."""
    sizes = tuple(width // tp.size() for width in block.projected.values())
    *qkv, z, b, a = sections(tp.size(), sizes)
    for name, places in ("qkv", joined(qkv)), ("z", z), ("b", b), ("a", a):
        yield f"in_proj_{name}.weight", Placement(module.in_proj.weight, tp, 0, places)
    channels = joined(sections(tp.size(), sizes[:3]))
    yield "conv1d.weight", Placement(module.conv1d.weight, tp, 0, channels)
    yield from ((name, plain(module.get_parameter(name), tp)) for name in ("A_log", "dt_bias"))
    yield "norm.weight", plain(module.out_norm.weight)
    yield "out_proj.weight", plain(module.out_proj.weight, tp, 1)


def places(module: Any) -> Iterator[tuple[str, Any]]:
    norm = module.out_norm
    plain_norm = hasattr(norm, "weight") and getattr(norm, "bias", None) is None
    yield (
        "delta" if plain_norm and module.use_qk_l2norm and not module.conv_bias else "unknown",
        module,
    )
    yield from [("column_linear", module.in_proj), ("row_linear", module.out_proj)]


def forward(
    forwards: Forwards,
    spec: ModelSpec,
    module: Any,
    hidden: Tensor,
    attention_mask: Tensor | None = None,
    packed_seq_params: Any = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """On [length, batch, hidden]."""
    projected = module.in_proj(hidden)[0]
    announce_use(module.conv1d)
    announce_use(module.out_norm)
    weight = module.out_norm.weight
    if not is_summed(forwards.config, weight):  # Each rank has only its own heads' gradient.
        weight = forwards.spread(weight, scattered=False)
    if is_centred(module.out_norm):
        weight = weight + 1  # Rounded, as in the checkpoint that the generator gets.
    layer = Delta(module.conv1d.weight, module.A_log, module.dt_bias, weight)
    return module.out_proj(
        mixed(forwards.kernels, spec, layer, module, projected, packed_seq_params)
    )
