"""verl: how its recipes are recognised. It writes no dump with both sides."""

from certify.config.tree import Tree
from certify.core.resolved import Resolved
from certify.frameworks.base import Framework, Launch


class Verl(Framework):
    def recognises(self, tree: Tree) -> bool:
        defaults = tree.get("defaults")
        composed = isinstance(defaults, list) and (
            "_self_" in defaults or "ppo_trainer" in defaults
        )
        return composed or "actor_rollout_ref" in tree

    def translate(self, launch: Launch) -> Resolved:
        from certify.frameworks.verl.translate import translate

        return translate(launch)
