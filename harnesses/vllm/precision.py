"""A recipe in vLLM, whose own loader writes only BF16 parameters."""

from typing import Any

from torch import Tensor

from certify.protocol import Setup
from harnesses.kernels.mxfp8_linear import mxfp8_of
from harnesses.precision.side import refits
from harnesses.precision.storage import quantise_modules


def quantise_model(setup: Setup, substitutions: list[str], network: Any) -> None:
    modules = setup.model.mxfp8.get(setup.role, {})
    quantise_modules(network, modules, masters=refits(setup))
    if refits(setup) and "mxfp8" in modules.values():
        substitutions.append("refits reach MXFP8 storage through a BF16 copy that vLLM keeps")


def plain(weight: Tensor) -> Tensor:
    """`weight.data`, unless that would lose its precision."""
    return weight if mxfp8_of(weight) else weight.data
