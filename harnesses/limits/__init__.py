"""What each engine can run, as far as that needs neither torch nor the engine.

The harnesses call these checks, and `certify check` calls them through an entry point.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType

from certify.core.resolved import Finding
from certify.protocol import Capabilities, Setup
from harnesses.limits import fsdp, megatron, megatron_rules, server, sglang, transformers, vllm
from harnesses.limits.models import check_layers
from harnesses.limits.replacements import check_replacements


@dataclass(frozen=True)
class Limits:
    """One engine's checks. Each takes a `Setup`, and raises `UsageError` as the harness would."""

    engine: ModuleType
    capabilities: Callable[[Setup], Capabilities]
    # What it takes from generation_config.json to alter logits, with the values that do nothing.
    neutral: Mapping[str, object] = field(default_factory=dict)
    opt_out: str = ""  # How to make it skip that file, by the option `{key}`.
    rules: Callable[..., list[Finding]] = lambda *_: []  # Of its own kernels on both sides.

    @property
    def checks(self) -> dict[str, Callable[[Setup], None]]:
        """By what each depends on, beside the config."""
        return {
            "settings": self._check_settings,
            "installed": self._check_installed,
            "model": self._check_model,
            "cpu": self.engine.check_cpu,
        }

    def _check_settings(self, setup: Setup) -> None:
        check_replacements(setup)
        self.engine.check_settings(setup)

    def _check_installed(self, setup: Setup) -> None:
        self.engine.check_installed(setup)
        self.engine.foresee_options(setup)

    def _check_model(self, setup: Setup) -> None:
        check_layers(setup.model)
        self.engine.check_model(setup)


ENGINES = {
    "fsdp": Limits(fsdp, lambda _: fsdp.CAPABILITIES),
    "megatron": Limits(megatron, megatron.capabilities, rules=megatron_rules.rules),
    "server": Limits(server, lambda _: server.CAPABILITIES),
    "sglang": Limits(sglang, lambda _: sglang.CAPABILITIES),
    "transformers": Limits(transformers, lambda _: transformers.CAPABILITIES, transformers.NEUTRAL),
    "vllm": Limits(vllm, lambda _: vllm.CAPABILITIES, vllm.NEUTRAL, vllm.OPT_OUT),
}
