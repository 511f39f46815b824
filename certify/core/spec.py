"""A model, described once: its layers as typed blocks. A family reads it from config.json."""

import re
from dataclasses import dataclass
from typing import Literal, TypeVar

from certify.core.errors import UsageError

Activation = Literal["swiglu", "squared_relu"]
PROJECTIONS = "gate_proj", "up_proj", "down_proj"


@dataclass(frozen=True)
class Rope:
    kind: str  # Transformers' `rope_type`.
    theta: float
    scaling: dict[str, object]  # That kind's other parameters.
    fraction: float = 1.0  # Of each head, from its start, that is rotated.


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

    @property
    def grouping(self) -> dict[str, int]:
        """The arguments of `route`, which a replacement need not take if there are none."""
        return {"groups": self.groups, "top_groups": self.top_groups} if self.groups > 1 else {}


Block = Attention | Mamba2 | MLP | MoE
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
    router: str = "gate"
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

    Blocks of one kind are alike but for their windows, so `attention`, `mamba`, `mlp` and `moe`
    stand for them all.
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
    def mlp(self) -> MLP | None:
        return next(iter(self.blocks(MLP)), None)

    @property
    def moe(self) -> MoE | None:
        return next(iter(self.blocks(MoE)), None)

    @property
    def rope(self) -> Rope | None:
        return next((block.rope for block in self.blocks(Attention)), None)

    @property
    def windows(self) -> list[int]:
        return sorted({block.window for block in self.blocks(Attention) if block.window})

    def window(self, layer: int) -> int | None:
        return next((it.window for it in self.layers[layer] if isinstance(it, Attention)), None)

    @property
    def experts(self) -> int:
        return moe.experts if (moe := self.moe) else 0

    @property
    def gated(self) -> bool:
        return any(block and block.activation == "swiglu" for block in (self.mlp, self.moe))

    @property
    def single_blocks(self) -> bool:
        """Whether a layer is one block, rather than attention and then an MLP or an MoE."""
        return len(self.names.blocks) == 1
