"""A model, described once: its layers as typed blocks. A family reads it from config.json."""

import re
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeVar

from certify.core.errors import UsageError

Activation = Literal["swiglu", "geglu", "clamped_swiglu", "squared_relu"]
PROJECTIONS = "gate_proj", "up_proj", "down_proj"


@dataclass(frozen=True)
class Rope:
    kind: str  # Transformers' `rope_type`.
    theta: float
    scaling: dict[str, object]  # That kind's other parameters.
    fraction: float = 1.0  # Of each head, from its start, that is rotated.
    interleaved: bool = False  # Neighbours form the pairs, rather than the two halves.


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope | None
    qk_norm: bool = False  # An RMSNorm on each query and key head.
    qkv_bias: bool = False
    output_bias: bool = False
    window: int | None = None  # A query sees this many keys, its own the last.
    sinks: bool = False  # Each head's softmax has one more, learned, score with no value.
    gate: bool = False  # `q_proj` gives each head its query and then a sigmoid gate for its result.
    scale: float | None = None  # Of the scores, if the config sets it.

    @property
    def rotated(self) -> int:
        """How many of a head's values RoPE turns."""
        return int(self.head_size * self.rope.fraction) if self.rope else 0


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """Multi-head latent attention (MLA): every head's keys and values come from one latent.

    The last `rope_size` values of a query or key head are rotated, and all key heads share them.
    """

    latent: int
    query_rank: int | None  # The queries' own latent, if they have one.
    rope_size: int
    value_size: int
    norm_epsilon: float  # Of the latents' norms.

    @property
    def rotated(self) -> int:
        return self.rope_size

    @property
    def nope_size(self) -> int:
        return self.head_size - self.rope_size


@dataclass(frozen=True)
class Mamba2:
    heads: int
    head_size: int
    groups: int
    state_size: int
    taps: int  # Of the convolution.

    @property
    def projected(self) -> dict[str, int]:
        """The parts of the input projection's result, and their widths."""
        inner, states = self.heads * self.head_size, self.groups * self.state_size
        return {"z": inner, "x": inner, "b": states, "c": states, "dt": self.heads}


@dataclass(frozen=True)
class DeltaRule:
    """The gated delta rule, after a convolution and before a gated norm of each value head."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # Of the convolution.
    chunk: ClassVar[int] = 64  # Engines' kernels prefill this many tokens at a time.

    @property
    def projected(self) -> dict[str, int]:
        """The results of the input projections, and their widths."""
        keys, heads = self.key_heads * self.key_size, self.value_heads
        values = heads * self.value_size
        return {"q": keys, "k": keys, "v": values, "z": values, "b": heads, "a": heads}


@dataclass(frozen=True)
class MLP:
    width: int
    activation: Activation
    bias: bool = False


@dataclass(frozen=True)
class MoE:
    experts: int
    top_k: int
    width: int  # Of one expert.
    activation: Activation
    normalize: bool  # The chosen experts' probabilities sum to 1.
    # A sigmoid router also has a bias that only chooses, and multiplies its result by `scale`.
    router: Literal["softmax", "sigmoid"] = "softmax"
    scale: float = 1.0
    shared: MLP | None = None
    latent: int | None = None  # The width that the routed experts work in, if not the model's.
    # A token's experts come from its best `top_groups` of this many equal groups.
    groups: int = 1
    top_groups: int = 1
    bias: bool = False  # In the router's scores, and in both of an expert's matmuls.
    limit: float | None = None  # Of `clamped_swiglu`.
    shared_gate: bool = False  # One sigmoid for each token scales the shared expert's result.

    @property
    def grouping(self) -> dict[str, int]:
        """The arguments of `route`, which a replacement need not take if there are none."""
        return {"groups": self.groups, "top_groups": self.top_groups} if self.groups > 1 else {}


Block = Attention | Mamba2 | DeltaRule | MLP | MoE
B = TypeVar("B", bound=Block)


@dataclass(frozen=True)
class Names:
    """What a checkpoint calls the model's parts."""

    root: str = "model"
    embeddings: str = "embed_tokens"
    final_norm: str = "norm"
    # For each block of a layer: its norm, and itself.
    blocks: tuple[tuple[str, str], ...] = (
        ("input_layernorm", "self_attn"),
        ("post_attention_layernorm", "mlp"),
    )
    post_norms: tuple[str, ...] = ()  # For each block, if the model has them.
    delta_rule: str = "linear_attn"  # In the place of attention.
    router: str = "gate"
    shared_expert: str = "shared_experts"
    # A layer's experts are `gate_up_proj[E, H, 2I]`, interleaved, and `down_proj[E, I, H]`.
    transposed_experts: bool = False
    stacked_experts: tuple[str, str] | None = None  # If two tensors hold all of a layer's experts.
    expert: tuple[str, str, str] = PROJECTIONS

    def stored(self, name: str) -> str:
        """Of a tensor whose name has `mlp` for the block, and `PROJECTIONS` within an expert."""
        for usual, own in zip(PROJECTIONS, self.expert, strict=True):
            if usual != own:
                name = re.sub(rf"(\.experts\.\d+)\.{usual}\.", rf"\1.{own}.", name)
        return name.replace(".mlp.", f".{self.blocks[-1][1]}.")


@dataclass(frozen=True)
class ModelSpec:
    """Each block reads an RMSNorm of the residual stream, and adds its result to that stream.

    Blocks of one kind are alike but for their windows and RoPE, so `attention`, `mamba`, `delta`,
    `mlp` and `moe` stand for them all.
    """

    layers: tuple[tuple[Block, ...], ...]
    hidden_size: int
    vocab_size: int
    context: int
    norm_epsilon: float
    tied: bool  # The head's weight is the embeddings'.
    names: Names = Names()
    logits_divisor: float = 1.0
    multipliers: bool = False  # Constants scale the embeddings, scores, blocks' results and logits.
    undescribed: tuple[str, ...] = ()  # What the config asks for that no field here says.
    norm_offset: bool = False  # Norms multiply by 1 + weight, but for the delta rule's gated one.
    embedding_scale: float = 1.0

    @property
    def post_norms(self) -> bool:
        """Whether each block's result passes through an RMSNorm too."""
        return bool(self.names.post_norms)

    @property
    def needs(self) -> list[str]:
        """The features that an engine must say that it covers, as a message would name them."""
        attentions, moes = self.blocks(Attention), self.blocks(MoE)
        activations = {block.activation for block in (self.mlp, self.moe) if block}
        features = {
            "norms with an offset": self.norm_offset,
            "norms after blocks": self.post_norms,
            "scaled embeddings": self.embedding_scale != 1,
            "scaled attention": any(block.scale is not None for block in attentions),
            "two RoPE tables": len(self.ropes) > 1,
            "attention sinks": any(block.sinks for block in attentions),
            "gated attention": any(block.gate for block in attentions),
            "latent attention": self.blocks(LatentAttention),
            "the delta rule": self.delta,
            "GeGLU": "geglu" in activations,
            "clamped SwiGLU": "clamped_swiglu" in activations,
            "biased experts": any(block.bias for block in moes),
            "a gated shared expert": any(block.shared_gate for block in moes),
            "latent experts": any(block.latent for block in moes),
        }
        return [name for name, present in features.items() if present]

    @property
    def has_blocks(self) -> bool:
        """An unknown family's layers are empty, and only an engine's own code can run them."""
        return any(self.layers)

    def require_blocks(self, needer: str) -> None:
        if not self.has_blocks:
            raise UsageError(
                f"{needer} needs a description of the model's blocks, and certify has none for "
                f"{self.undescribed[0]}. Such a model runs on transformers, fsdp and vllm, with "
                "generation.stack=stock (or vLLM's native) and training.stack=stock."
            )

    def blocks(self, kind: type[B]) -> list[B]:
        return [block for layer in self.layers for block in layer if isinstance(block, kind)]

    @property
    def attention(self) -> Attention:
        self.require_blocks("This engine or layout")
        return self.blocks(Attention)[0]

    @property
    def mamba(self) -> Mamba2 | None:
        return next(iter(self.blocks(Mamba2)), None)

    @property
    def delta(self) -> DeltaRule | None:
        return next(iter(self.blocks(DeltaRule)), None)

    @property
    def recurrent(self) -> Mamba2 | DeltaRule | None:
        """The block that carries a state from token to token."""
        return self.mamba or self.delta

    @property
    def mlp(self) -> MLP | None:
        return next(iter(self.blocks(MLP)), None)

    @property
    def moe(self) -> MoE | None:
        return next(iter(self.blocks(MoE)), None)

    @property
    def rope(self) -> Rope | None:
        return next((block.rope for block in self.blocks(Attention)), None)

    @property
    def ropes(self) -> list[Rope]:
        """Each different one."""
        ropes = [block.rope for block in self.blocks(Attention) if block.rope]
        return [rope for index, rope in enumerate(ropes) if ropes.index(rope) == index]

    @property
    def windows(self) -> list[int]:
        return sorted({block.window for block in self.blocks(Attention) if block.window})

    def window(self, layer: int) -> int | None:
        return block.window if (block := self.attention_in(layer)) else None

    def attention_in(self, layer: int) -> Attention | None:
        return next((it for it in self.layers[layer] if isinstance(it, Attention)), None)

    @property
    def experts(self) -> int:
        return moe.experts if (moe := self.moe) else 0

    @property
    def gated(self) -> bool:
        return any(block and block.activation != "squared_relu" for block in (self.mlp, self.moe))

    @property
    def single_blocks(self) -> bool:
        """Whether a layer is one block, rather than attention and then an MLP or an MoE."""
        return len(self.names.blocks) == 1
