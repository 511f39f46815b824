"""TRL's `GRPOTrainer`, whose logprobs have the bits of its colocated vLLM's."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import trl
from torch import Tensor
from torch.nn.functional import pad

from certify.protocol import UsageError
from harnesses.common.forwards import refuse
from harnesses.common.patching import Seams
from harnesses.frameworks import parity
from harnesses.frameworks.settings import refuse_settings, slices_for, switch_on_vllm
from harnesses.transformers import make_invariant, merged_weights, model_logprobs
from harnesses.vllm import coverage, inspection

__all__ = ["GRPOTrainer"]

_seams = Seams(lambda: f"TRL {trl.__version__}", "Install trl==1.20.0.")
AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Of vLLM's sampling parameters, those that leave a token's distribution alone.
HARMLESS = {"stop", "stop_token_ids", "ignore_eos", "max_tokens", "seed", "detokenize"}
HARMLESS |= {"skip_special_tokens", "include_stop_str_in_output"}


class GRPOTrainer(trl.GRPOTrainer):
    """It takes the arguments of TRL's. A setting that cannot be bitwise raises `ValueError`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        hooks = "_get_per_token_logps_and_entropies", "_generate_and_score_completions"
        _seams.require(trl.GRPOTrainer, *hooks, "_compute_loss")
        _check(inspect.signature(super().__init__).bind(*args, **kwargs).arguments.get("args"))
        switch_on_vllm()
        super().__init__(*args, **kwargs)
        self._parity, self._sampled = parity.Parity(), list[list[int]]()
        self._dtype = AUTOCAST.get(self.accelerator.mixed_precision, self.model.dtype)
        generation, tp = self.vllm_generation, self.args.vllm_tensor_parallel_size
        self._check_engine(generation)
        for model in filter(None, (self.model, self.ref_model)):
            make_invariant(model, **slices_for(tp, tp))
        if hasattr(self.model, "peft_config"):  # PEFT's own merge rounds otherwise.
            _seams.replace(generation, "_iter_named_params", self._weights)
        _seams.wrap(generation, "sync_weights", self._refit)
        _seams.wrap(generation.llm, "generate", self._generate_and_note)

    def _check_engine(self, generation: Any) -> None:
        refuse(coverage.engine_gaps(generation.llm))
        served, fsdp = generation.llm.llm_engine.model_config.dtype, generation._dist.fsdp_version
        truncates = self.top_p < 1 or self.top_k or self.min_p
        gaps = {
            f"The dtypes differ: vLLM computes in {served}, and the trainer in {self._dtype}. Set "
            "bf16 or fp16 to match, or change the checkpoint's dtype.": served != self._dtype,
            "Under top_p, top_k or min_p, TRL scores what vLLM sampled from only with "
            "vllm_importance_sampling_correction=True and vLLM 0.28 or later.": truncates
            and not generation.return_sampling_mask,
            "Use DDP or FSDP2.": self.is_deepspeed_enabled or (self.is_fsdp_enabled and fsdp != 2),
        }
        refuse_settings("TRL", gaps)

    def _weights(self) -> Any:
        return merged_weights(self.model, self._dtype, self.accelerator.device)

    def _refit(self, sync_weights: Callable[[], None]) -> None:
        sync_weights()
        self._sampled.clear()
        if suspect := self._parity.unexplained():
            tokens = torch.tensor(suspect, device=self.accelerator.device)
            with self.accelerator.autocast():
                evidence = parity.evidence(self.model, tokens, self._weights(), self._dtype)
            self.vllm_generation.llm.collective_rpc(inspection.EXPLAIN, args=(evidence,))

    def _generate_and_note(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        results = generate(*args, **kwargs)
        self._sampled += [[*it.prompt_token_ids, *it.outputs[0].token_ids] for it in results]
        return results

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        sampling_mask: Tensor | None = None,
        **others: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if given := [name for name, value in others.items() if value is not None]:
            raise UsageError(f"The invariant stack scores text alone, but TRL passed {given[0]}.")
        # The last column predicts nothing.
        tokens = pad(input_ids.where(attention_mask > 0, -1)[:, -logits_to_keep:], (0, 1), value=-1)
        score = partial(
            model_logprobs, model, temperature=self.temperature, entropy=compute_entropy
        )
        results = []
        for rows in torch.arange(len(tokens)).split(batch_size or len(tokens)):
            inputs: dict[str, Any] = {
                "input_ids": input_ids[rows],
                "attention_mask": attention_mask[rows],
            }
            inputs |= {"output_router_logits": True} if compute_aux_loss else {}
            support = None if sampling_mask is None else pad(sampling_mask[rows], (0, 0, 0, 1))
            with self.accelerator.autocast():
                results.append(score(tokens[rows], inputs, support=support))
        logprobs, entropies, outputs = zip(*results, strict=True)
        self._scored = torch.cat(logprobs)[:, :-1]
        return (
            self._scored,
            torch.cat(entropies)[:, :-1] if compute_entropy else None,
            torch.stack([it.aux_loss for it in outputs]).mean() if compute_aux_loss else None,
        )

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        """TRL scores here only if an optimizer step may come before a sample's own pass."""
        batch = super()._generate_and_score_completions(inputs)
        if (scored := batch.get("old_per_token_logps")) is not None:
            self._compare(batch, scored)
        return batch

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        loss = super()._compute_loss(model, inputs)
        if inputs.get("old_per_token_logps") is None:
            self._compare(inputs, self._scored)
        del self._scored
        return loss

    def _compare(self, batch: dict[str, Any], scored: Tensor) -> None:
        def before(row: int, column: int) -> Tensor:
            prompt = batch["prompt_ids"][row][batch["prompt_mask"][row] > 0]
            tokens = torch.cat([prompt, batch["completion_ids"][row, : column + 1]])
            if self._sampled and tokens.tolist() not in (it[: len(tokens)] for it in self._sampled):
                parity.LOG.warning(
                    "certify: Different token ids: vLLM was never given a sequence that the "
                    "trainer scored. Look for text that is decoded and tokenised again."
                )
            return tokens[:-1]

        mask = batch["completion_mask"] * batch.get("tool_mask", 1)
        self._parity.compare(batch["sampling_per_token_logps"], scored, mask, before)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        logs.update(self._parity.totals())
        self._parity.reset()
        super().log(logs, *args, **kwargs)


def _check(config: Any) -> None:
    if config is None or not config.use_vllm or config.vllm_mode != "colocate":
        refuse_settings("TRL", {"Set use_vllm=True and vllm_mode='colocate'.": True})
    unknown = sorted(set(config.generation_kwargs or ()) - HARMLESS)
    gaps = {
        "Set repetition_penalty=1.": config.repetition_penalty != 1,
        "Set temperature above 0.": config.temperature <= 0,
        "Unset vllm_structured_outputs_regex.": config.vllm_structured_outputs_regex,
        f"Remove {', '.join(unknown)} from generation_kwargs.": unknown,
        "Set cast_lm_head_to_fp32=False.": config.cast_lm_head_to_fp32,
        "Set use_liger_kernel=False.": config.use_liger_kernel,
        "Set torch_compile=False.": config.torch_compile,
    }
    refuse_settings("TRL", gaps)
