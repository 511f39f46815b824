"""Stock Transformers, in a process that no harness has patched: tokens and reference logprobs."""

import gc
import sys
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from datetime import datetime
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, GenerationConfig

from certify.protocol import (
    Completion,
    Config,
    Dtype,
    Job,
    Model,
    OperatorErrors,
    Progress,
    Prompt,
    ReferenceWorker,
    Shown,
    UsageError,
)
from harnesses.common import platform
from harnesses.common.readout import Readout
from harnesses.models.classes import architecture_of, decoder_layers, dropouts, sized_spec
from harnesses.models.weights import Weights
from harnesses.precision.reference import RoundedLinears
from harnesses.tracing.points import model_points
from harnesses.tracing.values import Values, assemble
from harnesses.transformers import compat
from harnesses.transformers.loading import empty_model, fill, load_model
from harnesses.transformers.passes import Forward
from harnesses.transformers.retrace import Listener, Retrace
from harnesses.transformers.scoring import teacher_force

# Some chat templates print today's date, which would move the bits every midnight.
TEMPLATE_DATE = datetime(2025, 1, 1)
# Transformers would prefer these to plain PyTorch. An engine under test may share them, and their
# float32 matmuls are TF32.
KERNEL_PACKAGES = "mamba_ssm", "causal_conv1d", "fla"
SPECIAL = "eos", "pad", "bos", "unk"


class Reference:
    def __init__(self, config: Config, model: Model, progress: Progress) -> None:
        sys.modules.update(dict.fromkeys(KERNEL_PACKAGES))  # type: ignore[arg-type]
        compat.check_version()
        self.config, self.model, self.progress = config, model, progress
        self.device = platform.choose_device(config.device)
        self.architecture, self.spec = architecture_of(model), sized_spec(model)
        self.tokenizer = _load_tokenizer(model)

    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    def release(self) -> None:
        """Leave the device's memory to the engines."""
        gc.collect()
        torch.cuda.empty_cache()

    def special_tokens(self) -> list[int]:
        """The ids of end-of-sequence first, and then of padding and the like."""
        sources = [self.architecture, self.tokenizer]
        if self.model.folder and (self.model.folder / "generation_config.json").is_file():
            with suppress(OSError, ValueError):  # The checks of sampling say what is wrong with it.
                sources.append(GenerationConfig.from_pretrained(self.model.folder))
        named = [getattr(it, f"{name}_token_id", None) for name in SPECIAL for it in sources]
        ids = [id for it in named for id in (it if isinstance(it, list) else [it])]
        known = (id for id in ids if isinstance(id, int) and 0 <= id < self.spec.vocab_size)
        return list(dict.fromkeys(known))

    def limits(self) -> tuple[int, int, int]:
        """The size of the vocabulary, the longest sequence, and the number of experts."""
        return self.spec.vocab_size, self.spec.context, self.spec.experts

    def substitutions(self) -> list[str]:
        notes, stored = [], self.model.stored
        if self.tokenizer is None:
            notes.append("the model has no tokenizer: text is read as UTF-8 bytes")
        elif not self.tokenizer.chat_template:
            notes.append("the model has no chat template: turns are joined as plain text")
        if stored.multimodal:
            notes.append(f"the multimodal {stored.multimodal} runs as its text model alone")
        if stored.fp8_block:
            notes.append("the checkpoint's block FP8 weights load as BF16: no FP8 matmul ran")
        if stored.mxfp4:
            notes.append("the checkpoint's MXFP4 weights load as BF16: no FP4 matmul ran")
        if keys := dropouts(self.model):
            notes.append(f"dropout is off, and a job must switch it off too: {', '.join(keys)}")
        return notes

    def encode_text(self, text: str) -> list[int]:
        if self.tokenizer is None:
            return [byte % self.spec.vocab_size for byte in text.encode()]
        return self.tokenizer.encode(text)

    def encode_prompts(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        return [self._encode_prompt(prompt, number) for number, prompt in enumerate(prompts, 1)]

    def _encode_prompt(self, prompt: Any, number: int) -> list[int]:
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if isinstance(chat[0], int):
            return prompt
        if self.tokenizer is None or not self.tokenizer.chat_template:
            return self.encode_text("\n\n".join(turn["content"] for turn in chat))
        try:
            with compat.template_date(TEMPLATE_DATE):
                return self.tokenizer.apply_chat_template(
                    chat, add_generation_prompt=True, return_dict=False
                )
        except Exception as error:  # A template is a program, and may raise anything.
            raise UsageError(
                f"The model's chat template refuses prompt {number}: {error}"
            ) from None

    def score(self, job: Job, dtype: Dtype) -> list[Completion]:
        return self._score(self._network(dtype), job, dtype)

    def check_operators(self, job: Job, shown: Sequence[Shown]) -> list[OperatorErrors]:
        """Hold each operator of a trainer to float32, and stock's own at the run's dtype too."""
        (request,), dtype = job.requests, self.config.precision.dtype
        trainer = assemble([it.values for it in shown], len(request.sequence))
        operators = {(it.layer, it.name): it.operator for it in model_points(self.spec)}
        stock: Values = {}
        errors: list[OperatorErrors] = []

        def keep(point: tuple[int, str], value: Tensor) -> None:
            stock[point] = value.to("cpu", copy=True)

        def measure(point: tuple[int, str], exact: Tensor) -> None:
            (layer, name), operator = point, operators[point]
            combines = operator == "combine" and (layer, "expert_down") not in trainer
            if name == "expert_down" or combines:
                operator = "experts"
            elif name == "attention":  # Stock shows it only after a gate, or from expanded latents.
                operator = "attention"
            pair = trainer[point], stock.pop(point)
            inside = layer if layer < len(self.spec.layers) else None
            errors.append(OperatorErrors(operator, inside, *_row_errors(name, exact, *pair)))

        # A stock trainer may round attention's scores, as only the eager implementation does.
        options = {"attn_implementation": "eager"} if self.config.training.stack == "stock" else {}
        results = []
        passes: list[tuple[Dtype, Listener]] = [(dtype, keep), ("fp32", measure)]
        for precision, listener in passes:
            network = self._network(precision, **options)
            Retrace(network, self.spec, trainer, listener)
            results += self._score(network, job, precision)
        scored = next(it.completion for it in shown if it.completion)
        for name in "logprobs", "processed":
            own, usual, exact = (getattr(it, name) for it in (scored, *results))
            errors.append(OperatorErrors("logprobs", None, abs(own - exact), abs(usual - exact)))
        return errors

    def _network(self, dtype: Dtype, **options: Any) -> Any:
        """It holds one layer's weights at a time."""
        # A container may have switched TF32 on, which would blur the float32 reference.
        torch.set_float32_matmul_precision("highest")
        if not self.spec.has_blocks:
            return self._from_host_memory(dtype)
        network = empty_model(self.model, platform.DTYPES[dtype], self.device, **options).eval()
        weights, base = Weights(self.model), network.base_model
        paths = {module: path for path, module in network.named_modules()}
        # `network.device` is that of its first parameter, so the embeddings stay.
        embeddings = network.get_input_embeddings()
        fill(embeddings, paths[embeddings], weights, self.device)
        compat.follow_time_step_limit(network)
        for module in *base.layers, getattr(base, self.spec.names.final_norm), network.lm_head:
            module.register_forward_pre_hook(partial(self._bring, paths[module], weights))
            module.register_forward_hook(self._drop)
        return network

    def _from_host_memory(self, dtype: Dtype) -> Any:
        """Only Transformers' loader knows an unknown family's names, and it loads them all."""
        host = torch.device("cpu")
        network = load_model(self.model, platform.DTYPES[dtype], host, self.progress).eval()
        layers = decoder_layers(network)
        waiting = list(layers)
        del layers[:]
        network.to(self.device)
        for layer in layers.extend(waiting):
            layer.register_forward_pre_hook(partial(self._move, self.device))
            layer.register_forward_hook(partial(self._move, host))
        return network

    def _move(self, device: torch.device, module: torch.nn.Module, *_: Any) -> None:
        module.to(device)
        self.progress(0)

    @torch.no_grad()
    def _score(self, network: Any, job: Job, dtype: Dtype) -> list[Completion]:
        fp8 = self.model.fp8.get("training") if dtype != "fp32" else None
        readout = Readout(job.sampling, self.spec.vocab_size, kernels=None)
        with RoundedLinears(network, fp8) if fp8 else nullcontext():
            completions, _ = teacher_force(Forward(network), job.requests, readout)
        self.progress(job.tokens)
        return completions

    def _bring(self, path: str, weights: Weights, module: torch.nn.Module, inputs: Any) -> None:
        fill(module, path, weights, self.device)

    def _drop(self, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        module.to("meta")
        self.progress(0)


def _row_errors(name: str, exact: Tensor, trainer: Tensor, stock: Tensor) -> list[Any]:
    """The trainer's and stock's, relative to each row's norm."""
    exact, trainer, stock = (it.to(exact.device).float() for it in (exact, trainer, stock))
    size = exact.norm(dim=1).clamp(min=1e-30)
    if name == "route":  # Where stock's rounding picks other experts, it is no measure.
        size[((stock != 0) != (exact != 0)).any(1)] = torch.inf
    return [((it - exact).norm(dim=1) / size).cpu().numpy() for it in (trainer, stock)]


def _load_tokenizer(model: Model) -> Any:
    if not model.has_tokenizer:
        return None
    try:
        return AutoTokenizer.from_pretrained(model.folder, trust_remote_code=model.trusted)
    except Exception as error:  # The tokenizers library raises a bare Exception.
        raise UsageError(f"The tokenizer of {model.name} does not load: {error}") from None


_: type[ReferenceWorker] = Reference  # mypy holds it to what `certify` calls.
