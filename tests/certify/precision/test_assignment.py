"""From a precision file to the modules that each side quantises."""

import pytest

from certify.check.result import Check
from certify.core.errors import UsageError
from certify.inputs.model import resolve_model
from certify.loading import load_config, resolve
from certify.precision.assignment import assign
from tests.harnesses.precision.recipes import (
    MXFP8,
    STORED,
    by_pattern,
    config,
    matcher,
    write_recipe,
)
from tests.inline import on_both_sides


def assigned(name, *overrides):
    chosen = load_config(name, overrides)
    return assign(chosen.precision, resolve_model(chosen.model))


def of_file(path, *overrides):
    return assigned("tiny-moe", f"precision.recipe={path}", *overrides)


def layers(modules):
    return sorted({int(path.split(".")[2]) for path in modules})


@pytest.mark.parametrize("model, last", [("qwen3-30b-a3b", 43), ("nemotron-3-nano", 47)])
def test_the_shipped_recipe_takes_the_routed_experts_of_the_inner_layers(model, last):
    found = assigned("mxfp8-30b-a3b", f"model.name={model}")
    modules = found.mxfp8["training"]
    assert found.mxfp8["generation"] == modules and not found.idle_matchers
    assert {(path.split(".", 3)[3], stores) for path, stores in modules.items()} == {
        ("mlp.experts.linear_fc1", "mxfp8"),
        ("mlp.experts.linear_fc2", "mxfp8"),
    }
    assert layers(modules)[0] >= 2 and layers(modules)[-1] == last


def test_the_first_match_wins(tmp_path):
    patterns = {"*.layers.[12].*": config({}), "*": config(MXFP8)}
    assert layers(of_file(by_pattern(tmp_path, patterns)).mxfp8["training"]) == [0, 3]
    backwards = of_file(by_pattern(tmp_path, dict(reversed(patterns.items()))))
    assert layers(backwards.mxfp8["training"]) == [0, 1, 2, 3]
    assert backwards.idle_matchers == {"rule1": "matches only modules that earlier matchers took"}


@pytest.mark.parametrize(
    "evaluation, stores", [(None, {"bf16"}), ({}, set()), (STORED, {"mxfp8"})], ids=str
)
def test_generation_follows_the_evaluation_recipe_if_there_is_one(tmp_path, evaluation, stores):
    found = of_file(by_pattern(tmp_path, {"*": config(MXFP8, evaluation)})).mxfp8
    assert set(found["generation"].values()) == stores
    assert set(found["training"].values()) == {"bf16"}


def test_matchers_that_take_no_effect_are_flagged_with_the_reason(tmp_path):
    configs = {"on": config(MXFP8), "weak": config({"fp8_quantization_recipe": "mxfp8"})}
    matchers = {
        "forgotten": {"type": "glob", "pattern": "*", "config": "on"},
        "local": matcher("*.local_experts.*", "on"),
        "weak": matcher("*.linear_proj", "weak"),
        "working": matcher("*.linear_qkv", "on"),
    }
    found = of_file(write_recipe(tmp_path, configs, matchers))
    assert all(path.endswith("linear_qkv") for path in found.mxfp8["training"])
    assert found.idle_matchers == {
        "forgotten": "is disabled: it lacks `enabled: true`",
        "local": "matches no module",
        "weak": "names FP8, but lacks `override_nonquantized_autocast: true`",
    }


@pytest.mark.parametrize(
    "setting, reason",
    [
        ("model.name=tiny-dense", "routed_experts matches no module"),
        ("precision.last_layers_bf16=4", "leave 0 of 4 layers"),
    ],
)
def test_a_recipe_that_quantises_nothing_is_refused(setting, reason):
    with pytest.raises(UsageError, match=f"quantises no module.*{reason}"):
        of_file("routed-experts-mxfp8", setting)


@pytest.mark.parametrize(
    "rule, message",
    [
        ({"fp4_quantization_recipe": "nvfp4"}, "in NVFP4 a row's scale .* cannot be invariant"),
        ({"fp8_quantization_recipe": "tensorwise"}, "per-tensor FP8 .* cannot be invariant"),
        ({"fp8_quantization_recipe": "delayed"}, "earlier batches"),
        ({"fp8_quantization_recipe": "MXFP8"}, "Use mxfp8"),
        (MXFP8 | {"fp8_params": True}, "Did you mean fp8_param"),
        (MXFP8 | {"fp8_param": "false"}, "without quotes"),
        (STORED | {"inherit_model_init_context": True}, "cannot be combined"),
        (STORED | {"override_nonquantized_autocast": False}, "would compute in BF16"),
        (None, "or {} for BF16"),
    ],
)
def test_a_rule_that_cannot_be_followed_is_refused_with_its_line(tmp_path, rule, message):
    with pytest.raises(UsageError, match=rf"recipe\.yaml, line \d+: configs\.rule0.*{message}"):
        of_file(by_pattern(tmp_path, {"*": config(rule)}))


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "has no matchers"),
        ("matchers: [a]", "matchers is"),
        ("matchers: {a: {enabled: true, type: regex}}", "Use glob"),
        ("configs: {b: {}}\nmatchers: {a: {enabled: true, type: glob, config: c}}", "Use b"),
        ("configs: {b: {}}\nmatchers: {a: {enabled: true, type: glob, config: b}}", "be a glob"),
        ("matchers:\n  a:\n    pattern: *.linear_fc1", "line 3"),
    ],
)
def test_a_malformed_file_gets_one_clear_error(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        of_file(tmp_path / "recipe.yaml")


def test_check_names_a_matcher_that_quantises_one_side_alone():
    assert Check(resolve("mxfp8-tiny-moe")).passed
    check = Check(resolve("mxfp8-tiny-moe", ["precision.recipe=routed-experts-mxfp8-generation"]))
    (reason,) = check.findings["reason"]
    assert reason.problem == "Its matcher routed_experts quantises modules in generation alone."


def test_a_mistyped_name_gets_a_suggestion():
    with pytest.raises(UsageError, match="Did you mean routed-experts-mxfp8"):
        of_file("routed-expert-mxfp8")


def checked(recipe, *overrides):
    chosen = load_config("tiny-moe", [f"precision.recipe={recipe}", *overrides])
    assignment = assign(chosen.precision, resolve_model(chosen.model))
    assignment.check(chosen)
    return assignment


def test_blockwise_fp8_needs_an_engines_own_kernels():
    with pytest.raises(UsageError, match="blockwise FP8 of generation, and certify has no kernels"):
        checked("routed-experts-blockwise")
    assignment = checked("routed-experts-blockwise", *on_both_sides("stack=stock"))
    assert {plan.format for plan in assignment.fp8.values()} == {"blockwise"}
    assert not assignment.mxfp8


def test_blockwise_storage_on_one_side_cannot_be_refitted(tmp_path):
    computed = MXFP8 | {"fp8_quantization_recipe": "blockwise"}
    recipe = by_pattern(tmp_path, {"*fc1": config(computed, computed | {"fp8_param": True})})
    assert checked(recipe, *on_both_sides("stack=stock")).fp8["generation"].stored
    with pytest.raises(UsageError, match="on one side alone"):
        checked(recipe, *on_both_sides("stack=stock"), "steps=1")


def test_one_side_has_one_fp8_format(tmp_path):
    blockwise = MXFP8 | {"fp8_quantization_recipe": "blockwise"}
    with pytest.raises(UsageError, match="mixes MXFP8 and blockwise"):
        of_file(by_pattern(tmp_path, {"*fc1": config(MXFP8), "*fc2": config(blockwise)}))
