"""The linear modules of a model, under the paths that Megatron's Transformer Engine spec has."""

from certify.core.spec import MLP, Attention, Block, Mamba2, MoE
from certify.protocol import Model, UsageError

PATHS = {
    Attention: ("self_attention.linear_qkv", "self_attention.linear_proj"),
    Mamba2: ("mixer.in_proj", "mixer.out_proj"),
    MLP: ("mlp.linear_fc1", "mlp.linear_fc2"),
    MoE: ("mlp.experts.linear_fc1", "mlp.experts.linear_fc2"),
}
SHARED_EXPERTS = ("mlp.shared_experts.linear_fc1", "mlp.shared_experts.linear_fc2")
LATENT = ("mlp.fc1_latent_proj", "mlp.fc2_latent_proj")


def linear_modules(model: Model) -> list[list[str]]:
    """Each layer's paths. Routers, embeddings and the output layer take no recipe."""
    model.spec.require_blocks("precision.recipe")
    if unnamed := [need for need in model.spec.needs if need != "latent experts"]:
        raise UsageError(
            f"{model.name} uses {' and '.join(unnamed)}, which precision.recipe does not cover. "
            "Leave it unset."
        )
    return [
        [f"decoder.layers.{n}.{path}" for block in layer for path in _paths(block)]
        for n, layer in enumerate(model.spec.layers)
    ]


def _paths(block: Block) -> tuple[str, ...]:
    if isinstance(block, MoE):
        return PATHS[MoE] + SHARED_EXPERTS * bool(block.shared) + LATENT * bool(block.latent)
    return PATHS[type(block)]
