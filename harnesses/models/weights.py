"""A model's tensors, one at a time, under the names that its checkpoint has on the hub."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from safetensors import safe_open

from certify.protocol import Model, UsageError
from harnesses.models.synthetic import synthetic_tensor

LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)\.")
TEXT_MODEL = re.compile(r"(?:model\.)?language_model\.(?:model\.)?(.+)")
EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
SCALES = "_scale_inv"  # After the name of a tensor in block FP8.
BLOCKS = "_blocks"  # And of one in MXFP4, which has "_scales" beside it.
FP4 = [sign * size for sign in (1, -1) for size in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)]


class Weights:
    """Of a multimodal checkpoint only the text model's, and quantised ones as BF16 values."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._files: dict[str, Callable[[], torch.Tensor]] = {}
        for path in model.weight_files:
            file = safe_open(path, "pt")
            for key in file.keys():  # noqa: SIM118
                if name := _in_text_model(key) if model.stored.multimodal else key:
                    self._files[name] = partial(file.get_tensor, key)
        for name in [it.removesuffix(BLOCKS) for it in self._files if it.endswith(BLOCKS)]:
            if model.stored.mxfp4 and self.stores(f"{name}_scales"):
                parts = (self._files.pop(name + end) for end in (BLOCKS, "_scales"))
                self._files[name] = partial(_from_mxfp4, *parts)

    def tensors(self, layers: int) -> Iterator[tuple[str, torch.Tensor]]:
        """All that a checkpoint holds, less any layers past the first `layers`."""
        for name in self._files:
            layer = LAYER.search(name)
            if not name.endswith(SCALES) and not (layer and int(layer[1]) >= layers):
                yield name, self._read(name)

    def stores(self, name: str) -> bool:
        """Whether a checkpoint holds a tensor of this very name."""
        return name in self._files

    def load(self, name: str, shape: Sequence[int], device: torch.device) -> torch.Tensor:
        """Return the tensor in the dtype that it is stored in."""
        spec = self.model.spec
        if name == "lm_head.weight" and spec.tied and not self.stores(name):
            name = "model.embed_tokens.weight"
        if self.model.synthetic_seed is not None:
            return synthetic_tensor(self.model.synthetic_seed, name, shape, device, spec=spec)
        renamed = name.replace(f"{spec.names.root}.", "model.")
        if not self.stores(name) and self.stores(renamed):
            name = renamed  # It was saved under Transformers' names.
        tensor = self._read(name) if self.stores(name) else self._of_a_stack(name)
        if tensor.shape != tuple(shape):
            raise UsageError(
                f"{name} of {self.model.name} has the shape {list(tensor.shape)}, but "
                f"config.json implies {list(shape)}. Use the config that belongs to the weights."
            )
        return tensor.to(device)

    def _of_a_stack(self, name: str) -> torch.Tensor:
        """One expert's weight, where a checkpoint keeps a layer's as Transformers' memory does."""
        if match := EXPERT.fullmatch(name):
            owner, expert, part = match.groups()
            stack = f"{owner}.{'down_proj' if part == 'down' else 'gate_up_proj'}"
            if self.stores(stack) and int(expert) < len(whole := self._read(stack)):
                own = whole[int(expert)]
                return own if part == "down" else own.chunk(2)[part == "up"]
        raise UsageError(f"{self.model.name} has no tensor {name}. Is it complete?")

    def _read(self, name: str) -> torch.Tensor:
        tensor, block = self._files[name](), self.model.stored.fp8_block
        if not tensor.is_floating_point() or tensor.itemsize > 1:
            return tensor
        if block is None or not self.stores(name + SCALES):
            raise UsageError(
                f"{name} of {self.model.name} is stored in FP8, which needs {name}{SCALES} beside "
                "it and a weight_block_size in config.json. Use the unquantised model."
            )
        scales, (rows, columns) = self._files[name + SCALES](), tensor.shape[-2:]
        blocks = [*tensor.shape[:-2], -(-rows // block[0]), -(-columns // block[1])]
        if list(scales.shape) != blocks or not scales.is_floating_point():
            raise UsageError(
                f"{name}{SCALES} of {self.model.name} is {list(scales.shape)} of {scales.dtype}, "
                f"but config.json implies {blocks} floats. Use the config that belongs to it."
            )
        spread = scales.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
        return (tensor.float() * spread[..., :rows, :columns]).bfloat16()


def _from_mxfp4(
    blocks: Callable[[], torch.Tensor], scales: Callable[[], torch.Tensor]
) -> torch.Tensor:
    """Exactly. A byte holds two values, the low bits first, and 32 values share an exponent.

    [experts, outputs, groups, 16] bytes become [experts, inputs, outputs], as in Transformers.
    """
    table, experts = torch.tensor(FP4), []
    for packed, exponents in zip(blocks(), scales(), strict=True):
        values = table[torch.stack([packed & 15, packed >> 4], -1).flatten(-2).int()]
        experts.append(values.ldexp(exponents[..., None].int() - 127).flatten(1).T.bfloat16())
    return torch.stack(experts)


def _in_text_model(name: str) -> str | None:
    """The name that a tensor of a multimodal checkpoint has in its text model alone, if any."""
    inner = match[1] if (match := TEXT_MODEL.fullmatch(name)) else name
    if inner.startswith(("lm_head.", "model.embed_tokens.", "model.layers.", "model.norm.")):
        return inner
    return f"model.{inner}" if match else None
