"""A framework needs only its line in the registry."""

from certify.core.resolved import Finding, Resolved
from certify.frameworks import FRAMEWORKS
from certify.frameworks.slime import Slime
from certify.loading import resolve
from tests.certify.frameworks.nemo_rl.samples import check, keys


class Another(Slime):
    def translate(self, path, tree, places, overrides):
        if "actor" not in tree:
            return None
        plain = resolve(None, [f"model.name={tree['actor']}"])

        class Recipe(Resolved):
            def key(self, name):
                return f"rollout.{name}"

            def own_rules(self):
                yield Finding("reason", self.get("lag", 1), "It lags.", "Set it to 0.")

        return Recipe(plain.config, plain.settings, [str(path)], is_recipe=True)


def test_check_reads_a_new_frameworks_recipe_with_its_keys_and_rules(tmp_path, capsys, monkeypatch):
    (recipe := tmp_path / "recipe.yaml").write_text("actor: tiny-dense")
    assert check(capsys, recipe)[0] == 2
    monkeypatch.setitem(FRAMEWORKS, "another", Another())
    code, document = check(capsys, recipe)
    assert (code, keys(document, "reasons")) == (1, ["rollout.lag"])
    assert document["config"]["model"]["name"] == "tiny-dense"
