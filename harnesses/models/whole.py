"""All of a model's tensors, for an engine's own loader."""

import torch
from torch import Tensor

from certify.protocol import Model
from harnesses.models.classes import architecture_of, model_class, sized_spec
from harnesses.models.synthetic import synthetic_tensor
from harnesses.models.weights import Weights


def all_tensors(model: Model) -> dict[str, Tensor]:
    """On the CPU, and named as in a checkpoint."""
    if model.synthetic_seed is None:
        return dict(Weights(model).tensors(len(sized_spec(model).layers)))
    from transformers.core_model_loading import revert_weight_conversion

    with torch.device("meta"):
        network = model_class(model)(architecture_of(model))
    stored, cpu = network.state_dict(), torch.device("cpu")
    values = {
        name: synthetic_tensor(model.synthetic_seed, name, tensor.shape, cpu, spec=model.spec)
        for name, tensor in (*network.named_parameters(), *network.named_buffers())
        if name in stored and tensor.is_floating_point() and tensor.dim()
    }
    return revert_weight_conversion(network, values)
