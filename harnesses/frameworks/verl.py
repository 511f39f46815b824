"""Importing this makes verl's FSDP engine and its vLLM rollout bitwise.

verl does so in each of its processes, given
`actor_rollout_ref.model.external_lib=harnesses.frameworks.verl`.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import verl
from verl.utils import tensordict_utils
from verl.utils.device import get_device_id, get_device_name
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead
from verl.workers.rollout.base import BaseRollout
from verl.workers.utils.padding import no_padding_2_padding

from certify.protocol import UsageError
from harnesses.common.patching import Seams
from harnesses.frameworks import parity
from harnesses.frameworks.settings import refuse_settings, slices_for, switch_on_vllm
from harnesses.limits.models import check_invariant
from harnesses.limits.transformers import COVERS
from harnesses.models.architecture import spec_of
from harnesses.transformers import make_invariant, merged_weights
from harnesses.transformers.head import fused_head
from harnesses.vllm import inspection

__all__: list[str] = []

_seams = Seams(lambda: f"verl {verl.__version__}", "Install verl==0.9.1.")
_worker = SimpleNamespace(actor=None, rollout=None)  # This process's engine, and rollout's config.
_setting = tensordict_utils.get_non_tensor_data


class InvariantEngine(FSDPEngineWithLMHead):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        model, engine = self.model_config, self.engine_config
        check_invariant(spec_of(model.hf_config), COVERS)
        gaps = {
            "Set model.use_liger=false.": model.use_liger,
            "Set model.use_fused_kernels=false: ours are fused too.": model.use_fused_kernels,
            "Set qat.enable=false.": self._qat_enabled,
            "Set model.lora.merge=true.": self._is_lora and not model.lora.get("merge"),
            "Set strategy=fsdp2 for LoRA.": self._is_lora and engine.strategy != "fsdp2",
        }
        refuse_settings("verl", gaps)
        model.hf_config._attn_implementation = "sdpa"  # It never runs, so needs no FlashAttention.
        self.parity, self._installed, self._adapted = parity.Parity(), False, True
        self._on_policy = True  # Whether the rollout has these weights, and none are compared yet.
        if not engine.forward_only:
            _worker.actor = self

    def install_kernels(self) -> None:
        """verl builds the rollout after the engines, and the arithmetic follows its layout."""
        if self._installed:
            return
        if (rollout := _worker.rollout) is None and self is _worker.actor:
            raise UsageError("certify covers verl's hybrid engine, but this worker has no rollout.")
        tp = rollout.tensor_model_parallel_size if rollout else 1
        slices = slices_for(tp, 1 if rollout and rollout.expert_parallel_size > 1 else tp)
        make_invariant(self.module, **slices, context_group=self.ulysses_parallel_group)
        self._installed = True

    def forward_backward_batch(
        self, data: Any, loss_function: Any, forward_only: bool = False
    ) -> Any:
        self.install_kernels()
        reference = self is not _worker.actor or not self._adapted
        self._comparing = self._on_policy and not reference
        outputs = super().forward_backward_batch(data, loss_function, forward_only)
        self._on_policy &= reference
        if not forward_only:  # verl averages a step's values, so each is the step's total.
            totals = self.parity.totals(self.get_data_parallel_group())
            outputs["metrics"] |= {name: [count] for name, count in totals.items()}
        return outputs

    @contextmanager
    def disable_adapter(self) -> Iterator[None]:
        """The actor then stands in for the reference policy."""
        with super().disable_adapter(), _seams.patched(self, "_adapted", False):
            yield

    def forward_step(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as self._pass:
            return super().forward_step(*args, **kwargs)

    def prepare_model_inputs(self, micro_batch: Any) -> Any:
        inputs, layout = super().prepare_model_inputs(micro_batch)
        temperatures = torch.as_tensor(micro_batch["temperature"]).unique().tolist()
        gaps = {
            "Use one temperature for all samples.": len(temperatures) > 1,
            "Distil without top-k.": _setting(micro_batch, "distillation_use_topk", False),
        }
        refuse_settings("verl", gaps)
        if inputs["attention_mask"] is None:
            tokens = layout["input_ids_rmpad_rolled"][None]
        else:
            tokens = inputs["input_ids"].roll(-1, 1).where(inputs["attention_mask"] > 0, -1)
        head = fused_head(
            self.module,
            tokens,
            temperature=temperatures[0],
            entropy=_setting(micro_batch, "calculate_entropy", False),
            banned_from=len(self.model_config.tokenizer),  # As verl's rollout does.
        )
        self._pass.enter_context(head)
        return inputs, layout

    def prepare_model_outputs(
        self, output: Any, output_args: Any, micro_batch: Any, **others: Any
    ) -> Any:
        logprobs, entropies = output.logits.unbind(-1)
        fused, results = micro_batch.copy(), SimpleNamespace(log_probs=logprobs, entropy=entropies)
        tensordict_utils.assign_non_tensor(fused, use_fused_kernels=True)
        outputs = super().prepare_model_outputs(results, output_args, fused, **others)
        if self._comparing:
            self._compare(micro_batch, outputs["log_probs"])
        return outputs

    def _compare(self, batch: Any, logprobs: Any) -> None:
        def before(row: int, column: int) -> torch.Tensor:
            numbers = torch.arange(len(logprobs.values()), device=logprobs.device)
            last = int(no_padding_2_padding(numbers, batch)[row, column])
            return batch["input_ids"].values()[int(batch["input_ids"].offsets()[row]) : last + 1]

        given = batch.select("rollout_log_probs", "response_mask").to_padded_tensor()
        scored = no_padding_2_padding(logprobs, batch)
        self.parity.compare(given["rollout_log_probs"], scored, given["response_mask"], before)

    def get_per_tensor_param(self, *args: Any, **kwargs: Any) -> Any:
        if not self._is_lora:
            return super().get_per_tensor_param(*args, **kwargs)
        return merged_weights(
            self.module, self._autocast_dtype, torch.device(get_device_id())
        ), None

    def refitted(self) -> str | None:
        """Every rank calls this after a refit. It returns evidence of any new mismatch."""
        self._on_policy = True
        self.parity.reset()
        if not (suspect := self.parity.unexplained()):
            return None
        tokens, dtype = torch.tensor(suspect, device=get_device_id()), self._autocast_dtype
        with self.eval_mode(), torch.autocast(get_device_name(), dtype, dtype != torch.float32):
            return parity.evidence(self.module, tokens, self.get_per_tensor_param()[0], dtype)


def _engine_class(original: Any, task: str, backend: str) -> Any:
    found = original(task, backend)
    if task != "language_model":
        return found
    if found is not FSDPEngineWithLMHead:
        raise UsageError(f"certify covers verl's FSDP engines, not {backend}. Use strategy=fsdp2.")
    return InvariantEngine


def _follow(original: Any, rollout: Any, *args: Any, **kwargs: Any) -> None:
    original(rollout, *args, **kwargs)
    config, actor = rollout.config, _worker.actor
    if actor is None:
        return
    processed = config.logprobs_mode == "processed_logprobs"
    penalty = config.get("repetition_penalty", 1)
    gaps = {
        "Set rollout.name=vllm.": config.name != "vllm",
        "Set rollout.calculate_log_probs=true.": not config.calculate_log_probs,
        f"The dtypes differ: vLLM computes in {config.dtype}, and the trainer in "
        f"{actor._autocast_dtype}. Set rollout.dtype to match.": (
            getattr(torch, config.dtype, None) != actor._autocast_dtype
        ),
        "verl's trainer neither truncates nor penalises: set rollout.top_p=1, top_k=-1 and "
        "repetition_penalty=1.": processed
        and (config.top_p < 1 or config.top_k > 0 or penalty != 1),
        "Set rollout.logprobs_mode=processed_logprobs.": not processed
        and (config.temperature, config.logprobs_mode) != (1, "raw_logprobs"),
    }
    refuse_settings("verl", gaps)
    _worker.rollout = config
    _seams.require(rollout, "_execute_method")
    rollout.update_weights = partial(_refit, rollout, rollout.update_weights)


async def _refit(rollout: Any, update_weights: Any, *args: Any, **kwargs: Any) -> None:
    await update_weights(*args, **kwargs)
    try:
        await rollout._execute_method(inspection.REQUIRE)
    except Exception as error:  # Ray and vLLM each wrap a worker's error in their own.
        raise UsageError(f"verl's vLLM does not run the invariant kernels: {error}") from error
    if evidence := _worker.actor.refitted():
        await rollout._execute_method(inspection.EXPLAIN, args=(evidence,))


_seams.require(
    FSDPEngineWithLMHead, "prepare_model_inputs", "prepare_model_outputs", "forward_step"
)
_seams.wrap(EngineRegistry, "get_engine_cls", _engine_class)
_seams.wrap(BaseRollout, "__init__", _follow)
switch_on_vllm()
