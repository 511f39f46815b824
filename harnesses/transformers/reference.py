"""Stock Transformers, in a process that no harness has patched: tokens and reference logprobs."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from datetime import datetime
from functools import partial
from typing import Any

import torch
from transformers import AutoTokenizer

from certify.protocol import Completion, Config, Dtype, Job, Model, Progress, Prompt, UsageError
from harnesses import platform
from harnesses.models.architecture import expert_count, read_architecture
from harnesses.models.hybrid import is_hybrid
from harnesses.models.weights import Weights
from harnesses.precision.yardstick import RoundedLinears
from harnesses.readout import Readout
from harnesses.transformers import compat
from harnesses.transformers.loading import empty_model, fill
from harnesses.transformers.passes import Forward
from harnesses.transformers.scoring import teacher_force

# Some chat templates print today's date, which would move the bits every midnight.
TEMPLATE_DATE = datetime(2025, 1, 1)
# Transformers would prefer these to plain PyTorch. An engine under test may share them, and their
# float32 matmuls are TF32.
KERNEL_PACKAGES = "mamba_ssm", "causal_conv1d"


class Reference:
    def __init__(self, config: Config, model: Model, progress: Progress) -> None:
        sys.modules.update(dict.fromkeys(KERNEL_PACKAGES))  # type: ignore[arg-type]
        compat.check_version()
        self.model, self.progress = model, progress
        self.device = platform.choose_device(config.device)
        self.architecture = read_architecture(model)
        self.tokenizer = _load_tokenizer(model)

    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    def limits(self) -> tuple[int, int, int]:
        """The size of the vocabulary, the longest sequence, and the number of experts."""
        config = self.architecture
        return config.vocab_size, config.max_position_embeddings, expert_count(config)

    def substitutions(self) -> list[str]:
        if self.tokenizer is None:
            return ["the model has no tokenizer: text is read as UTF-8 bytes"]
        if not self.tokenizer.chat_template:
            return ["the model has no chat template: turns are joined as plain text"]
        return []

    def encode_text(self, text: str) -> list[int]:
        if self.tokenizer is None:
            return [byte % self.architecture.vocab_size for byte in text.encode()]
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

    @torch.no_grad()
    def score(self, job: Job, dtype: Dtype) -> list[Completion]:
        """Score the job in one batch, holding one layer's weights at a time."""
        # A container may have switched TF32 on, which would blur the float32 reference.
        torch.set_float32_matmul_precision("highest")
        fp8 = self.model.fp8.get("training") if dtype != "fp32" else None
        network = empty_model(self.model, platform.DTYPES[dtype], self.device).eval()
        weights, base = Weights(self.model), network.base_model
        paths = {module: path for path, module in network.named_modules()}
        # `network.device` is that of its first parameter, so the embeddings stay.
        embeddings = network.get_input_embeddings()
        fill(embeddings, paths[embeddings], weights, self.device)
        compat.follow_time_step_limit(network)
        norm = base.norm_f if is_hybrid(self.architecture) else base.norm
        for module in *base.layers, norm, network.lm_head:
            module.register_forward_pre_hook(partial(self._bring, paths[module], weights))
            module.register_forward_hook(self._drop)
        readout = Readout(job.sampling, self.architecture.vocab_size, kernels=None)
        with RoundedLinears(network, fp8) if fp8 else nullcontext():
            completions, _ = teacher_force(Forward(network), job.requests, readout)
        self.progress(job.tokens)
        return completions

    def _bring(self, path: str, weights: Weights, module: torch.nn.Module, inputs: Any) -> None:
        fill(module, path, weights, self.device)

    def _drop(self, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        module.to("meta")
        self.progress(0)


def _load_tokenizer(model: Model) -> Any:
    if not model.has_tokenizer:
        return None
    try:
        return AutoTokenizer.from_pretrained(model.folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises a bare Exception.
        raise UsageError(f"The tokenizer of {model.name} does not load: {error}") from None
