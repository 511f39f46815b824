"""Inheritance, interpolation and overrides."""

import pytest

from certify.core.errors import UsageError
from certify.loading import load_config, resolve
from tests.certify.frameworks.nemo_rl.samples import BASE, TRAINING, child


def test_later_parents_win_and_each_setting_knows_its_line(tmp_path):
    child(tmp_path, "policy: {generation: {top_p: 0.5, top_k: 9}}", "bases/first.yaml")
    second = tmp_path / "bases" / "second.yaml"
    second.write_text("policy:\n  generation:\n    top_p: 0.25\n")
    recipe = child(
        tmp_path,
        "policy:\n  model_name: acme/other\n",
        "llm/recipe.yaml",
        "[../bases/first.yaml, ../bases/second.yaml]",
    )
    settings = resolve(str(recipe)).settings
    found = {name: (it.value, it.place) for name, it in settings.items()}
    assert found["model.name"] == ("acme/other", f"{recipe}, line 3")
    assert found["sampling.top_p"] == (0.25, f"{second}, line 3")
    assert found["sampling.top_k"][0] == 9
    assert found["training.layout.ep"] == (8, f"{BASE}, line 21")


def test_override_replaces_a_top_level_section_and_no_other(tmp_path):
    text = """policy:
      _override_: true
      model_name: acme/dense
      megatron_cfg: {enabled: true, moe_router_dtype: fp32}
      generation: {backend: vllm}
    """
    assert load_config(str(child(tmp_path, text))).training.layout.ep == 1
    nested = resolve(str(child(tmp_path, "policy: {megatron_cfg: {_override_: true}}")))
    assert nested.config.training.layout.ep == 8
    assert [(it.kind, it.setting.key) for it in nested.findings] == [
        ("ignored", f"{TRAINING}._override_")
    ]


def test_a_misplaced_parent_is_named_with_the_one_nearby(tmp_path):
    child(tmp_path, name="parent.yaml")
    recipe = child(tmp_path, name="recipes/recipe.yaml", parent="parent.yaml")
    with pytest.raises(UsageError) as error:
        resolve(str(recipe))
    assert f"there is no file {tmp_path / 'recipes' / 'parent.yaml'}" in str(error.value)
    assert "`defaults: ../parent.yaml`" in str(error.value)


def test_endless_inheritance_is_refused(tmp_path):
    child(tmp_path, name="a.yaml", parent="b.yaml")
    with pytest.raises(UsageError, match="circle"):
        resolve(str(child(tmp_path, name="b.yaml", parent="a.yaml")))
    for parents in "{}.yaml", "[{0}.yaml, {0}.yaml]":
        child(tmp_path, name="0.yaml")
        for level in range(1, 30):
            last = child(tmp_path, name=f"{level}.yaml", parent=parents.format(level - 1))
        with pytest.raises(UsageError, match="limit of 16 levels or 64 files"):
            resolve(str(last))


def test_interpolation_follows_the_overrides(monkeypatch):
    monkeypatch.setenv("MODEL", "acme/from-the-shell")
    overrides = [
        "policy.train_micro_batch_size=${add:${cluster.num_nodes}, 1}",
        "cluster.num_nodes=2",
        "policy.model_name=${oc.env:MODEL}",
    ]
    resolved = resolve(str(BASE), overrides)
    assert resolved.settings["training.logprob_batch_size"].value == 9
    assert resolved.config.model.name == "acme/from-the-shell"


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("${data.cache}", "A_VARIABLE_THAT_NOBODY_SETS"),
        ("${policy.tokenizer.name}", "refers to itself"),
        ("${policy.nothing}", "policy.nothing"),
        ("${eval:1}", "not one of the resolvers"),
        ("${mul:a, 1000000000}", "not both numbers"),
        ("???", "Missing"),
        ("${bomb.9}", "limit of 10,000 characters"),
    ],
)
def test_a_value_that_cannot_be_resolved_is_named(tmp_path, value, cause):
    bomb = "".join(f"  '{n}': {f'${{bomb.{n - 1}}}' * 9 if n else 'x'}\n" for n in range(10))
    recipe = child(tmp_path, f"policy:\n  model_name: '{value}'\nbomb:\n{bomb}")
    with pytest.raises(UsageError, match=f"line 3: policy.model_name=.*{cause}"):
        resolve(str(recipe))


def test_hydras_signs_add_and_remove():
    overrides = [f"~{TRAINING}.moe_permute_fusion", f"++{TRAINING}.moe_grouped_gemm=true", "+a=1"]
    options = load_config(str(BASE), overrides).training.options
    assert options["moe_grouped_gemm"] is True
    assert "moe_permute_fusion" not in options
    with pytest.raises(UsageError, match="Did you mean policy"):
        resolve(str(BASE), ["polcy.precision=float16"])


def test_certifys_own_keys_work_in_a_file_as_in_overrides(tmp_path):
    text = "model: {name: tiny-moe}\nsteps: ${cluster.num_nodes}\ngrpo: {group_size: 3, seed: 1}\n"
    config = load_config(str(child(tmp_path, text)), ["grpo.group_size=5"])
    assert (config.model.name, config.steps, config.grpo.group_size) == ("tiny-moe", 4, 5)
    with pytest.raises(UsageError, match=r'line 3: unknown key "generation.backend"'):
        resolve(str(child(tmp_path, "generation:\n  backend: vllm\n")))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_parent_from_windows_reads_like_a_clean_one(tmp_path, encoding):
    parent = tmp_path / "parent.yaml"
    parent.write_text(BASE.read_text(), encoding, newline="\r\n")
    assert load_config(str(child(tmp_path, parent=parent.name))) == load_config(str(BASE))
