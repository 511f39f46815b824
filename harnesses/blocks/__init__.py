"""For each kind of block: `steps`, its trace points, and `cases`, its calls of kernels."""

from types import ModuleType

from certify.core.spec import MLP, Attention, DeltaRule, LatentAttention, Mamba2, MoE
from harnesses.blocks import attention, delta, latent, mamba, mlp, moe

BLOCKS: dict[type, ModuleType] = {
    Attention: attention,
    LatentAttention: latent,
    Mamba2: mamba,
    DeltaRule: delta,
    MLP: mlp,
    MoE: moe,
}
