"""NeMo RL's own rules for `check`, and its spelling of the keys that other rules name."""

from collections.abc import Iterator
from dataclasses import replace

from certify.core.resolved import OUR_STACKS, Finding, Resolved, Setting, must_set
from certify.frameworks.common.generation import LAGGING
from certify.frameworks.nemo_rl import sources
from certify.frameworks.nemo_rl.asynchrony import without_lag


class ResolvedRecipe(Resolved):
    def key(self, name: str) -> str:
        role, _, option = name.partition(".options.")
        engine = option and self.get(f"{role}.engine").value
        if engine != "megatron":
            return f"policy.generation.vllm_kwargs.{option}" if engine == "vllm" else name
        own = role == "generation" and (not option.startswith("env.") or self._own_variables())
        section = "generation.mcore_generation_config" if own else "megatron_cfg"
        return f"policy.{section}.{option.replace('env.', 'env_vars.', 1)}"

    def our_kernels(self) -> str:
        if not self._has_a_switch():
            return super().our_kernels()
        return (
            "Set policy.generation.vllm_cfg.env_vars.CERTIFY_VLLM_INVARIANT=1, and "
            f"policy.worker_extension_cls_fqn to a worker that calls {sources.SWITCH}. To check "
            f"or run that, pass {OUR_STACKS}."
        )

    def as_written(self, setting: Setting) -> Setting:
        return replace(setting, value=True if setting.key.endswith(".enabled") else "fp8")

    def overridden_options(self) -> list[str]:
        names = (name for name, it in self.settings.items() if ".model_overrides." in it.key)
        return [name.partition(".options.")[2] for name in names]

    def own_rules(self) -> Iterator[Finding]:
        yield from unprocessed_logprobs(self)
        yield from _loop(self)
        if self._has_a_switch() and self.config.training.stack == "invariant":
            yield from _beyond_the_switch(self)

    def engine_rules(self) -> Iterator[Finding]:
        if self.config.training.engine == "megatron":
            yield from _megatron(self)

    def _has_a_switch(self) -> bool:
        return (self.config.generation.engine, self.config.training.engine) == ("vllm", "megatron")

    def _own_variables(self) -> bool:
        """Whether generation has a map of its own. A new one would replace training's."""
        generation, training = (
            {it.place for name, it in self.settings.items() if name.startswith(prefix)}
            for prefix in ("generation.options.env.", "training.options.env.")
        )
        return generation != training


def unprocessed_logprobs(resolved: Resolved) -> Iterator[Finding]:
    mode = resolved.get("generation.logprobs_mode")
    if mode.value == "raw_logprobs" and resolved.config.sampling.processes:
        problem = "Generation reports raw logprobs, and the trainer processed ones."
        fix = "Sample with temperature 1, top_p 1 and no top_k"
        if "zero_train_gen_mismatch" not in mode.place:
            fix += f", or set {mode.key}=processed_logprobs"
        yield Finding("reason", mode, problem, f"{fix}.", sources.LOGPROBS)


def _beyond_the_switch(resolved: Resolved) -> Iterator[Finding]:
    neutral: dict[str, object] = {"sampling.top_p": 1, "sampling.top_k": None}
    if resolved.config.sampling.temperature != 1:
        neutral["training.defer_fp32_logits"] = False
    for name, value in neutral.items():
        if (setting := resolved.get(name)).value not in (None, value):
            problem = f"A run takes it, but in the job {sources.SWITCH} refuses it."
            yield must_set("caution", setting, problem, value, "")


def _loop(resolved: Resolved) -> Iterator[Finding]:
    if (setting := resolved.get("asynchronous")).value:
        yield Finding("reason", setting, LAGGING, without_lag(setting), sources.ASYNCHRONOUS)
    if (setting := resolved.get("force_on_policy_ratio")).value:
        problem = "The trainer may skip scoring, and then `certify diff` has nothing to compare."
        yield must_set("caution", setting, problem, False, sources.BACK_ENDS)


def _megatron(resolved: Resolved) -> Iterator[Finding]:
    for name in "sequence_packing", "fused_linear_logprobs":
        if (setting := resolved.get(f"training.{name}")).value:
            problem = "With this, scoring takes another log-softmax than generation's."
            yield must_set("reason", setting, problem, False, sources.LATER_ZERO_KL)
    colocated = resolved.get("generation.colocated")
    if colocated.value and not resolved.get("generation.shares_model").value:
        problem = "Older versions reuse the training model, and ignore generation's model settings."
        yield must_set("caution", colocated, problem, False, sources.GENERATION)
    if resolved.config.training.stack == "native":
        problem = "Later versions refuse this in batch-invariant mode, and refuse Hopper too."
        for setting, value in (colocated, False), (resolved.get("training.layout.tp"), 1):
            if setting.value != value:
                yield must_set("caution", setting, problem, value, sources.LATER_ZERO_KL)
