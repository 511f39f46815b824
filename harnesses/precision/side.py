"""What the recipe means for one side of a run."""

from typing import Any

import torch
from torch import Tensor

from certify.protocol import Model, Setup, UsageError
from harnesses.common.platform import DTYPES, device_name
from harnesses.kernels.mxfp8 import round_to_mxfp8
from harnesses.kernels.mxfp8_linear import mxfp8_of
from harnesses.precision.modules import ROUTER, module_path, module_weights
from harnesses.precision.storage import quantise_modules

BLACKWELL = 10  # The first compute capability with an MXFP8 matmul.
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def check_recipe(setup: Setup, device: torch.device, engine_quantises: bool) -> list[str]:
    """Refuse what this side cannot quantise, and return the substitutions for what it can."""
    role, side, modules = setup.role, setup.side, _modules(setup)
    if side.stack != "invariant" and role in setup.model.fp8:
        cannot = f"{role}.stack={side.stack} cannot run precision.recipe"
        emulate = f"{role}.stack=invariant, which emulates MXFP8"
        if not engine_quantises:
            raise UsageError(
                f"{cannot}: only Megatron takes a precision file for its own kernels. Use "
                f"{role}.engine=megatron, or {emulate}."
            )
        # Launching Megatron's MXFP8 matmul on such a GPU destroys the CUDA context.
        if setup.model.fp8[role].format == "mxfp8" and not _has_mxfp8(device):
            raise UsageError(
                f"{cannot}: {device_name(device)} has no MXFP8 matmul, which needs a Blackwell "
                f"GPU. Use {emulate}, or a blockwise recipe on Hopper."
            )
    if not modules:
        return []
    if "experts" in side.kernels and any(".experts." in path for path in modules):
        raise UsageError(
            f"{role}.kernels.experts would bypass precision.recipe. Replace grouped_linear or the "
            "activation instead."
        )
    notes = ["MXFP8 matmuls are emulated: BF16 kernels multiply the dequantised operands"]
    if role == "training" and refits(setup):
        notes.append("gradients pass straight through MXFP8, unquantised, to BF16 master weights")
    return notes


def apply_recipe(setup: Setup, network: Any) -> None:
    quantise_modules(network, _modules(setup), masters=setup.role == "training" and refits(setup))


def refits(setup: Setup) -> bool:
    return setup.config.steps > 0 or setup.config.suite == "full"


def sides_agree(model: Model) -> bool:
    """Whether one model can serve both sides."""
    generation, training = (model.fp8.get(role) for role in ("generation", "training"))
    return generation == training


def as_both_store(model: Model, name: str, tensor: Tensor) -> Tensor:
    """If either side stores a tensor in MXFP8, the sides can only agree on its rounded values."""
    path = module_path(name) if model.mxfp8 else None
    stored = path and any(modules.get(path) == "mxfp8" for modules in model.mxfp8.values())
    return round_to_mxfp8(tensor) if stored else tensor


def read_back(network: Any) -> dict[str, tuple[str, str | None]]:
    """What each module's weights are stored in, and what their products have been computed in."""
    found = {}
    for path, parameters in module_weights(network).items():
        stores, computes = zip(*map(_formats, parameters), strict=True)
        known = None not in computes and not path.endswith(ROUTER)
        found[path] = _joined(stores), _joined(computes) if known else None
    return found


def _formats(parameter: Tensor) -> tuple[str, str | None]:
    own = _NAMES.get(parameter.dtype, str(parameter.dtype).removeprefix("torch."))
    mxfp8 = mxfp8_of(parameter)
    if mxfp8 is None:
        return own, own
    ran = (mxfp8.experts or mxfp8).products
    return own if mxfp8.stored is None else "mxfp8", "mxfp8" if ran else None


def _joined(formats: tuple[str, ...]) -> str:
    return "+".join(sorted(set(formats)))


def _modules(setup: Setup) -> dict[str, str]:
    """Those whose MXFP8 our kernels emulate."""
    return setup.model.mxfp8.get(setup.role, {}) if setup.side.stack == "invariant" else {}


def _has_mxfp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= BLACKWELL
