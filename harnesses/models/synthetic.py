"""Synthetic weights that depend on the seed and the tensor's name alone.

Each value is an integer hash of its index, so every device, engine and layout gets the same model.
A change to these values needs a new SYNTHETIC_WEIGHTS_VERSION in certify/inputs/model.py.
"""

import hashlib
import math
import re
from collections.abc import Sequence

import torch

from certify.core.spec import ModelSpec

CHUNK, CPU_CHUNK = 1 << 24, 1 << 17  # Values at a time. The second fits in a processor's cache.
LOGIT_SPREAD = 2.0
EMBEDDINGS = "model.embed_tokens.weight", "backbone.embeddings.weight", "lm_head.weight"
FINAL_NORMS = "model.norm.weight", "backbone.norm_f.weight"
# By the end of the name. The heads of a Mamba layer remember from a few tokens to a few hundred,
# and a router's bias overturns some of its choices but not most.
HYBRID_MOMENTS = {"A_log": (0.0, 1.0), "dt_bias": (-2.5, 0.8), "e_score_correction_bias": (0, 0.02)}


def synthetic_tensor(
    seed: int,
    name: str,
    shape: Sequence[int],
    device: torch.device,
    wide: bool = False,
    spec: ModelSpec | None = None,
) -> torch.Tensor:
    """Uniform values in BF16, like a checkpoint's: a float32 reference has the same weights.

    A router's bias, and whatever is `wide`, fills a float32 mantissa, so that narrowing it shows.
    A model whose norms, embeddings or experts are unusual needs its `spec`.
    """
    dtype = torch.float32 if wide or name.endswith("e_score_correction_bias") else torch.bfloat16
    mean, deviation = _moments(name, shape) if spec is None else _moments_in(spec, name, shape)
    digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
    keys = int.from_bytes(digest[:4], "little"), int.from_bytes(digest[4:8], "little")
    # A 16-bit integer has a standard deviation of 2^16 / sqrt(12).
    step = deviation * math.sqrt(12) / 2**16
    values = torch.empty(math.prod(shape), dtype=dtype, device=device)
    if values.is_cuda and dtype == torch.bfloat16 and len(values) <= 2**32:
        from harnesses.models.synthetic_cuda import fill  # It imports Triton.

        fill(values, keys, step, mean)
        return values.view(*shape)
    chunk = CPU_CHUNK if values.is_cpu else CHUNK
    for start in range(0, len(values), chunk):
        state = torch.arange(start, min(start + chunk, len(values)), device=device)
        for key, odd in zip(keys, (0x21F0AAAD, 0x735A2D97), strict=True):
            state ^= (state >> 15) ^ key
            state.mul_(odd).bitwise_and_(0xFFFFFFFF)
        uniform = (state >> 16).float().sub_(32767.5)
        values[start : start + chunk] = uniform.mul_(step).add_(mean)
    return values.view(*shape)


def _moments_in(spec: ModelSpec, name: str, shape: Sequence[int]) -> tuple[float, float]:
    """Those that make a tensor act as it does in a plain model."""
    if spec.names.transposed_experts and len(shape) == 3:
        shape = shape[0], shape[2], shape[1]
    mean, deviation = _moments(name, shape)
    if name in EMBEDDINGS:
        deviation /= spec.embedding_scale
    elif name in FINAL_NORMS:
        deviation *= spec.embedding_scale
    elif (moe := spec.moe) and moe.limit and len(shape) == 3:
        spread = moe.limit / 2  # So that some activations reach the clamp.
        deviation *= spread**-2 if name.endswith("down_proj") else spread
    is_norm = name.endswith("norm.weight") and f".{spec.names.delta_rule}." not in name
    return mean - (is_norm and spec.norm_offset), deviation


def _moments(name: str, shape: Sequence[int]) -> tuple[float, float]:
    """The mean and standard deviation that keep tokens distinct and routing spread."""
    unit = shape[-1] ** -0.5
    if moments := HYBRID_MOMENTS.get(name.rpartition(".")[2]):
        return moments
    if name in EMBEDDINGS:
        return 0.0, 1.0
    if name in FINAL_NORMS:
        # Random signs, or tied embeddings would predict each token's own input.
        return 0.0, LOGIT_SPREAD * unit
    if name.endswith("bias"):
        return 0.0, 0.1
    if name.endswith(".sinks"):
        return 1.5, 1.0  # Enough to take a share from dozens of keys.
    if len(shape) == 1:
        return 1.0, 0.1
    if layer := re.fullmatch(r"model\.layers\.(\d+)\.\w+_attn\.(o|out)_proj\.weight", name):
        # Random attention averages its context: undamped, deep layers see one token everywhere.
        return 0.0, 0.7 * unit / math.sqrt(int(layer[1]) + 1)
    if layer := re.fullmatch(r"backbone\.layers\.(\d+)\..*\.(o|out|down)_proj\.weight", name):
        # Squared ReLU doubles relative errors, so undamped, a deep hybrid would be chaotic. One
        # flipped expert would also drown what the accuracy check looks for.
        return 0.0, (0.25 if ".experts." in name else 0.7) * unit / math.sqrt(int(layer[1]) + 1)
    return 0.0, unit
