"""TRL: how its recipes are recognised. It writes no dump with both sides."""

from certify.config.tree import Tree
from certify.core.resolved import Resolved
from certify.frameworks.base import Framework, Launch


class TRL(Framework):
    def recognises(self, tree: Tree) -> bool:
        return not tree.keys().isdisjoint({"model_name_or_path", "num_generations", "use_vllm"})

    def translate(self, launch: Launch) -> Resolved:
        from certify.frameworks.trl.translate import translate

        return translate(launch)
