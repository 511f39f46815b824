"""Whether colocated sides use one model, and with which settings."""

from dataclasses import replace

import torch

from certify.protocol import Setup
from harnesses.limits.megatron import GRAPH_SETTINGS, PAD_EXPERTS
from harnesses.megatron.settings import Settings, resolve
from harnesses.precision.side import sides_agree


def colocate(setup: Setup, device: torch.device) -> tuple[bool, Settings]:
    """Whether the sides share a model, and the settings that this side builds its model with.

    They share one only if each would build the same. Generation builds a second one otherwise.
    """
    config = setup.config
    if config.placement != "colocated":
        return False, resolve(setup, device)
    generation = resolve(replace(setup, role="generation"), device)
    training = resolve(replace(setup, role="training"), device)
    # Padded experts stay padded in training, unless our own kernels route them.
    apart = {*GRAPH_SETTINGS, *([PAD_EXPERTS] if setup.side.stack == "invariant" else [])}
    eager = {key: value for key, value in generation.model.items() if key not in apart}
    shared = (
        (generation.fixed, eager) == (training.fixed, training.model)
        and sides_agree(setup.model)
        # Graphs of single layers would capture the training passes too.
        and generation.model.get("inference_cuda_graph_scope", "block") == "block"
    )
    return shared, generation if shared or setup.role == "generation" else training
