"""What the invariant kernels cover of a Transformers model, and whether one has them."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from certify.core.spec import ModelSpec
from harnesses.common import forwards
from harnesses.common.forwards import is_one_of, is_replaced, origin
from harnesses.models.architecture import spec_of
from harnesses.transformers import compat, lora

WRAPPERS = nn.parallel.DistributedDataParallel, FullyShardedDataParallel, CheckpointWrapper
PARTS = nn.Linear, nn.Embedding, nn.Conv1d, nn.SiLU, nn.Identity, nn.ModuleList
TP_PARTS = nn.Linear, nn.Embedding
# The classes that these may come from beside the model's own, by the start of their full names.
KNOWN = (
    "transformers.activations.",
    *(origin(kind) for kind in (*WRAPPERS, *PARTS)),
    # A recurrent layer's gated norm, of which we read only the weight.
    "transformers.models.zamba2.modeling_zamba2.Zamba2RMSNormGated",
    "fla.modules.fused_norm_gate.FusedRMSNormGated",
)
LORA_MODEL = "peft.tuners.lora.model.LoraModel"


def unwrap(model: Any) -> Any:
    while is_one_of(model, *WRAPPERS):
        model = next(model.children())
    tuner = dict(model.named_children()).get("base_model")
    adapted = f"{type(tuner).__module__}.{type(tuner).__name__}" == LORA_MODEL
    return unwrap(tuner.model) if tuner and adapted else model


def text_spec(model: Any) -> ModelSpec:
    return spec_of(model.config.get_text_config())


def text_modules(model: Any) -> Iterator[tuple[str, Any]]:
    """Without a multimodal model's encoders, which no pass on text calls."""
    base, decoder = unwrap(model.base_model), compat.decoder(model)
    multimodal = "language_model" in base._modules
    encoders = [it for it in base.children() if multimodal and it is not decoder]
    unused = {module for encoder in encoders for module in encoder.modules()}
    return ((path, it) for path, it in lora.own_modules(model) if it not in unused)


def uncovered(model: Any) -> Iterator[str]:
    """The modules of an unwrapped model that the kernels can neither replace nor leave alone."""
    if not isinstance(model, PreTrainedModel):
        yield forwards.unknown("", model)
        return
    home = origin(type(unwrap(model.base_model))).rpartition(".")[0]
    known = (*KNOWN, f"{home}.") if home.startswith("transformers.models.") else KNOWN
    for path, module in text_modules(model):
        if lora.is_wrapper(module):
            yield from lora.uncovered(path, module)
        elif module is not model and not origin(type(module)).startswith(known):
            yield forwards.unknown(path, module)
        elif isinstance(module, nn.Linear) and compat.may_be_adapted(module):
            yield forwards.patched_over(path)


def tensor_parallel(model: Any) -> Iterator[str]:
    """FSDP2's parameters are DTensors only between passes, so there the kernels do the refusing."""
    if not any(isinstance(module, FSDPModule) for module in model.modules()):
        for path, module in lora.own_modules(model):
            for name, parameter in module.named_parameters(path, recurse=False):
                if isinstance(parameter, DTensor) and not isinstance(module, TP_PARTS):
                    yield (
                        f"{name} is a DTensor, and the invariant stack covers tensor parallelism "
                        "only in linears and embeddings. Leave this module whole."
                    )


def lost(model: Any) -> Iterator[str]:
    """Where a model never had the kernels, or something has since taken their place."""
    if found := list(uncovered(model)):
        yield from found
        return
    for path, module in text_modules(model):
        if (compat.module_kind(module) or lora.is_wrapper(module)) and not is_replaced(module):
            yield forwards.lacking(path)
    if not compat.has_attention(model):
        yield forwards.lacking("Attention")
    if getattr(model.config, "logits_scaling", 1) != 1 and compat.head_widens(model):
        yield (
            "lm_head has an output_dtype of its own, so its logits would be scaled without "
            "rounding. Shard it with the model, and not by itself."
        )


def gaps(model: Any) -> Iterator[str]:
    model = unwrap(model)
    yield from lost(model)
    yield from tensor_parallel(model)
