"""GraniteMoE, with its constant multipliers and its stacked experts."""

from dataclasses import replace

from certify.core.spec import Block, ModelSpec, MoE, Names
from certify.families.base import Size
from certify.families.llama import Llama

NAMES = Names(
    blocks=(("input_layernorm", "self_attn"), ("post_attention_layernorm", "block_sparse_moe")),
    router="router.layer",
    stacked_experts=("input_linear", "output_linear"),
)


class GraniteMoe(Llama):
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2
    logits_scaling: float = 1.0

    def feed_forward(self, layer: int) -> Block:
        """It takes its softmax over the chosen experts, which is the same as normalising."""
        sizes = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        return MoE(*sizes, "swiglu", normalize=True)

    def spec(self) -> ModelSpec:
        spec = super().spec()
        return replace(spec, names=NAMES, logits_divisor=self.logits_scaling, multipliers=True)
