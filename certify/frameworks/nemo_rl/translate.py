"""A NeMo RL recipe and its overrides as a config."""

from pathlib import Path

from certify.config.tree import read_file
from certify.core.errors import UsageError
from certify.core.maps import leaves
from certify.core.resolved import Resolved, Setting
from certify.core.schema import Config
from certify.frameworks.base import Launch
from certify.frameworks.common.arguments import Arguments
from certify.frameworks.common.assemble import assemble, complete
from certify.frameworks.common.draft import Draft
from certify.frameworks.common.generation import SAME_WEIGHTS
from certify.frameworks.common.hydra import HydraRecipe
from certify.frameworks.nemo_rl import sources
from certify.frameworks.nemo_rl.asynchrony import asynchronous
from certify.frameworks.nemo_rl.inheritance import REPLACE, Family
from certify.frameworks.nemo_rl.policy import read_policy
from certify.frameworks.nemo_rl.rules import ResolvedRecipe, unprocessed_logprobs

# A slip in the indentation puts these at the top level.
OF_THE_POLICY = (
    "dtensor_cfg",
    "dynamic_batching",
    "mcore_generation_config",
    "megatron_cfg",
    "model_name",
    "sequence_packing",
    "vllm_cfg",
)


class NemoRecipe(HydraRecipe):
    framework, policy, others = "NeMo RL", ("policy",), ("async_rl", "grpo", "loss_fn")


def translate(launch: Launch) -> Resolved:
    draft = Draft(_recipe(launch), launch.overrides)
    _inner_replacements(draft)
    read_policy(draft, draft.recipe)
    _beyond_the_policy(draft)
    _megatron_logprobs(draft, complete(draft))
    cluster = draft.recipe.section("cluster")
    nodes, each = (cluster.take(name, 1).value for name in ("num_nodes", "gpus_per_node"))
    resolved = assemble(draft, ResolvedRecipe, f"{nodes} × {each}")
    _refuse_false_passes(draft, resolved)
    return resolved


def _recipe(launch: Launch) -> NemoRecipe:
    arguments = Arguments(launch.arguments)
    if path := arguments.take("--config"):
        family = Family(Path(path), *read_file(Path(path)))
        if launch.path:
            raise UsageError(f"Both {launch.path} and --config {path} name a recipe. Keep one.")
    elif launch.path:
        family = Family(launch.path, launch.tree, launch.places)
    else:
        raise UsageError("NeMo RL's settings start from a recipe. Name its file.")
    recipe = NemoRecipe(family.files, family.tree, family.places)
    for word in arguments.words:
        recipe.apply(word.text, word.place)
    return recipe


def _inner_replacements(draft: Draft) -> None:
    recipe = draft.recipe
    marks = [key for key, _ in leaves(recipe.tree.get("policy"), ("policy",)) if key[-1] == REPLACE]
    for key in marks:
        setting = Setting(recipe.value(key), ".".join(key), recipe.place(key))
        why = "It replaces only top-level sections, so this one was merged."
        draft.ignored(setting, why, "Set each inherited key.", sources.INHERITANCE)
        recipe.remove(key, noted=False)


def _refuse_false_passes(draft: Draft, resolved: Resolved) -> None:
    """A run has one log-softmax for both sides, and would pass where the recipe's job does not."""
    for finding in unprocessed_logprobs(resolved):
        problem = "certify cannot run sides whose logprobs mean different things."
        draft.add("unsupported", finding.setting, problem, finding.fix)
    packing = draft.settings["training.sequence_packing"]
    if packing.value and resolved.config.training.stack == "native":
        draft.unsupported(packing, "NeMo RL's own log-softmax for packed sequences", False)


def _beyond_the_policy(draft: Draft) -> None:
    recipe = draft.recipe
    draft.settings |= {
        "asynchronous": asynchronous(recipe),
        "force_on_policy_ratio": recipe.section("loss_fn").flag("force_on_policy_ratio"),
    }
    if draft.settings["asynchronous"].value:
        draft.notes.append(SAME_WEIGHTS)
    checkpoint = recipe.section("checkpointing").unread().get("pretrained_checkpoint")
    if checkpoint and checkpoint.value:
        draft.unsupported(checkpoint, "a Megatron checkpoint, only a Hugging Face one")
    for name in recipe.tree:
        if name.startswith("policy.") or name in OF_THE_POLICY:
            setting = Setting("...", name, recipe.place((name,)))
            fix = "Nest it under policy, one key a level."
            draft.ignored(setting, "Nothing reads it at the top level.", fix, sources.INHERITANCE)


def _megatron_logprobs(draft: Draft, config: Config) -> None:
    """Where the two kinds differ, Megatron's own sampler returns the one that the job reads."""
    side, mode = config.generation, draft.settings.get("generation.logprobs_mode")
    own = side.engine == "megatron" and side.stack != "invariant"
    if mode and own and config.sampling.processes:
        draft.put("generation.options.logprobs_mode", mode)
