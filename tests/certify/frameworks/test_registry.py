"""A framework needs only its line in the registry."""

import subprocess
import sys

import pytest

from certify.core.resolved import Finding, Resolved
from certify.frameworks import FRAMEWORKS
from certify.frameworks.base import Framework
from certify.loading import resolve
from tests.certify.frameworks.nemo_rl.samples import BASE, check, keys
from tests.certify.samples import certify


class Another(Framework):
    def recognises(self, tree):
        return "actor" in tree

    def translate(self, launch):
        plain = resolve(None, [f"model.name={launch.tree['actor']}"])

        class Recipe(Resolved):
            def key(self, name):
                return f"rollout.{name}"

            def own_rules(self):
                yield Finding("reason", self.get("lag", 1), "It lags.", "Set it to 0.")

        return Recipe(plain.config, plain.settings, [str(launch.path)], is_recipe=True)


def test_check_reads_a_new_frameworks_recipe_with_its_keys_and_rules(tmp_path, capsys, monkeypatch):
    (recipe := tmp_path / "recipe.yaml").write_text("actor: tiny-dense")
    assert check(capsys, recipe)[0] == 2
    monkeypatch.setitem(FRAMEWORKS, "another", Another())
    code, document = check(capsys, recipe)
    assert (code, keys(document, "reasons")) == (1, ["rollout.lag"])
    assert document["config"]["model"]["name"] == "tiny-dense"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--framework", "nemo"], "nothing to check"),
        (["default", "--framework", "nemo"], "Use verl, nemo-rl, slime, trl"),
        ([BASE, "--framework", "trl"], "a recipe for nemo-rl, not trl"),
        (["--", "--lr", "1"], "Add --framework"),
        (["default", "--", "actor_rollout_ref.rollout.n=1"], "Add --framework"),
    ],
)
def test_the_framework_must_be_known_and_fit_the_file(capsys, arguments, message):
    code, _, error = certify(capsys, "check", *arguments)
    assert (code, message in error) == (2, True)


def test_a_script_is_not_taken_for_a_recipe(tmp_path, capsys):
    (script := tmp_path / "train.sh").write_text("python3 train.py --lr 1")
    code, _, error = certify(capsys, "check", script)
    assert (code, "after --" in error) == (2, True)


def test_without_a_framework_two_dashes_only_end_the_options(capsys):
    assert certify(capsys, "check", "--", "tiny-dense", "steps=1")[0] == 0


def test_no_framework_and_no_torch_is_imported():
    launches = {
        "verl": [f"actor_rollout_ref.{it}" for it in ("model.path=tiny-moe", "rollout.name=vllm")],
        "slime": ["--hf-checkpoint=tiny-moe", "--num-layers=1"],
        "trl": ["--model_name_or_path=tiny-moe", "--use_vllm", "--use_peft"],
    }
    script = (
        "import sys; from certify.cli import execute\n"
        f"for name, words in {launches}.items():\n"
        "    assert execute(['check', '--framework', name, '--', *words]) == 1\n"
        "assert not {'torch', 'transformers', 'peft', 'trl', 'verl', 'vllm'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
