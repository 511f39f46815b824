"""For each kind of block: `steps`, its trace points, and `cases`, its calls of kernels."""

from types import ModuleType

from certify.core.spec import MLP, Attention, LatentAttention, Mamba2, MoE
from harnesses.blocks import attention, latent, mamba, mlp, moe

BLOCKS: dict[type, ModuleType] = {
    Attention: attention,
    LatentAttention: latent,
    Mamba2: mamba,
    MLP: mlp,
    MoE: moe,
}
