"""Megatron's Mamba layer without `mamba_ssm`, and the states that its dynamic engine keeps."""

from typing import Any

import torch
from megatron.core.inference.utils import InferenceMode
from megatron.core.models.hybrid import hybrid_block
from megatron.core.ssm import mamba_context_parallel, mamba_mixer
from megatron.core.transformer import ModuleSpec
from torch.nn.functional import pad

from harnesses.common.mixer import States
from harnesses.kernels import StateBatch
from harnesses.megatron.compat import patched, require
from harnesses.megatron.compat.layers import HAVE_TE, announce_use, torch_norm

# `MambaMixer` has the first built in, and Megatron's own specs leave it the second.
NORM_EPSILON, TAPS = 1e-5, 4


def missing_libraries() -> list[str]:
    """Of those that Megatron's own hybrid stack needs."""
    found = {
        "Transformer Engine": HAVE_TE,
        "mamba-ssm": mamba_mixer.HAVE_MAMBA_SSM,
        "causal-conv1d": mamba_mixer.causal_conv1d_fn is not None,
    }
    return [name for name, present in found.items() if not present]


def projects_batch_first(mixer: Any) -> bool:
    """Whether its two projections see [batch, length, hidden] in this forward pass."""
    own_forward = "forward" not in vars(mixer)
    chooses = own_forward and hasattr(mixer, "_use_batch_first_ssm")
    return chooses and mixer._use_batch_first_ssm(InferenceMode.is_active())


def make_deterministic() -> None:
    """Megatron's error asks for a variable that it does not read."""
    from megatron.core.tuning import set_deterministic_mode

    set_deterministic_mode(True)


def convolution(mixer: Any) -> tuple[Any, Any]:
    """Its weight and bias, which older releases keep in a module."""
    if hasattr(mixer, "conv1d_weight"):
        return mixer.conv1d_weight, mixer.conv1d_bias
    announce_use(mixer.conv1d)
    return mixer.conv1d.weight, mixer.conv1d.bias


def local_stack(**layers: Any) -> Any:
    """The spec of a stack of these layers, whose last norm needs no Transformer Engine."""
    if hasattr(hybrid_block.HybridStackSubmodules, "final_norm"):
        layers["final_norm"] = _FinalNorm
    return ModuleSpec(_LocalStack, submodules=hybrid_block.HybridStackSubmodules(**layers))


class _LocalStack(hybrid_block.HybridStack):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with patched(hybrid_block, "TENorm", _FinalNorm):  # Older releases build in this one.
            super().__init__(*args, **kwargs)


class _FinalNorm:
    """`HybridStack` calls a class to build its last norm, but would keep a function as it is."""

    def __new__(cls, **arguments: Any) -> Any:
        return torch_norm(**arguments)


class Mixer(mamba_mixer.MambaMixer):
    """The same parameters, for a forward pass that needs neither `mamba_ssm` nor einops."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with (
            patched(mamba_mixer, "HAVE_MAMBA_SSM", True),
            patched(mamba_mixer, "HAVE_EINOPS", True),
            patched(mamba_context_parallel, "HAVE_EINOPS", True),
            patched(mamba_mixer, "ExtendedRMSNorm", _NormWeight),
        ):
            super().__init__(*args, **kwargs)

    def refresh_cache(self) -> None:
        """Only Megatron's own kernels read those copies of the parameters."""


class _NormWeight(torch.nn.Module):
    def __init__(self, width: int, *, device: Any, dtype: torch.dtype, **_: Any) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(width, device=device, dtype=dtype))


def cached_states(mixer: Any, context: Any) -> tuple[StateBatch, States]:
    """The rows of this pass's requests, and their states. It never waits for the device.

    Decodes come first. Both kinds of request are padded with the slot -1, which owns no row, and
    the rows that alignment adds come last.
    """
    metadata, padded = context.mamba_metadata, context.padded_batch_dimensions
    require(metadata, "batch_indices_decode", "batch_indices_prefill", "intermediate_ssm_out")
    if metadata.intermediate_ssm_out is not None or context.num_speculative_tokens:
        raise ValueError(
            "The invariant Mamba layer keeps no earlier states. Switch off speculative decoding "
            "and prefix_caching_mamba_gb."
        )
    slots, lengths = [], []
    if padded.decode_req_count:
        slots.append(metadata.batch_indices_decode.int())
        lengths.append((slots[0] >= 0).int())
    if padded.prefill_req_count:
        slots.append(metadata.batch_indices_prefill)
        lengths.append(metadata.cu_seqlens.diff())
    offsets = pad(torch.cat(lengths).cumsum(0, dtype=torch.int32), (1, 0))
    states = context.mamba_states_cache(mixer.layer_number - mixer.pp_layer_offset)
    return StateBatch(offsets, torch.cat(slots)), states
