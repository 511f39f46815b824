"""What is refused before SGLang starts."""

import pytest

from certify.families import presets, read_spec
from certify.inputs.model import resolve_model
from certify.loading import load_config
from certify.protocol import Setup, UsageError
from harnesses.limits import ENGINES
from harnesses.limits.sglang import check_spec
from harnesses.sglang import plugin


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("generation.options.tp_size=2", "would be ignored. Use generation.layout.tp"),
        ("generation.options.host=0.0.0.0", "certify has to set it"),
        ("generation.options.speculative_algorithm=EAGLE", "is not supported with engine=sglang"),
        ("generation.options.attention_backend=fa3", "not cover generation.options.attention_b"),
        (f"generation.options.env.{plugin.INVARIANT}=1", "would be ignored"),
        ("generation.stack=native", "needs a GPU"),
        ("generation.layout.tp=2", "SGLang spreads experts over its tensor-parallel ranks"),
        ("model.name=tiny-hybrid", "does not cover Mamba layers in SGLang"),
    ],
)
def test_a_setting_that_cannot_run_is_named(setting, message):
    config = load_config(None, ["model.name=tiny-moe", "generation.engine=sglang", setting])
    setup, checks = (
        Setup(config, "generation", resolve_model(config.model)),
        ENGINES["sglang"].checks,
    )
    with pytest.raises(UsageError, match=message):
        for name in "settings", "model", "cpu":
            checks[name](setup)


def test_a_sliding_window_is_refused():
    windowed = presets()["tiny-dense"] | {"model_type": "mistral", "sliding_window": 16}
    with pytest.raises(UsageError, match="sliding-window attention"):
        check_spec(read_spec("windowed", windowed), invariant=True)


@pytest.mark.parametrize(
    "variables", [{plugin.INVARIANT: "yes"}, {plugin.INVARIANT: "1", plugin.ROW_SLICES: "0"}]
)
def test_the_plugin_fails_with_what_sglang_does_not_catch(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match=f"{name}={value} is not"):
        plugin.register()
