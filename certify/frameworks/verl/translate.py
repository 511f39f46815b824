"""verl's Hydra overrides, or a file of them, as a config."""

from dataclasses import replace

from certify.core.errors import UsageError
from certify.core.resolved import OUR_STACKS, Resolved, Setting
from certify.core.wording import suggestion
from certify.frameworks.base import Launch
from certify.frameworks.common.assemble import assemble, complete
from certify.frameworks.common.draft import Draft
from certify.frameworks.common.generation import LAGGING, SAME_WEIGHTS, switched_stacks
from certify.frameworks.common.recipe import KeyReader
from certify.frameworks.verl.actor import read_actor
from certify.frameworks.verl.composition import POLICY, VerlRecipe
from certify.frameworks.verl.rollout import read_rollout
from certify.frameworks.verl.sources import HOOK, OURS, VERL

SWITCH = f"{POLICY}.model.external_lib={HOOK}"
COVERED = {
    "training": ("fsdp", "model_engine=dp"),
    "generation": ("vllm", f"{POLICY}.rollout.name=vllm"),
}
INERT = ("hybrid_engine", "nccl_timeout", "profiler", "ref")


class ResolvedVerl(Resolved):
    def key(self, name: str) -> str:
        role, _, option = name.partition(".options.")
        if option.startswith("env."):
            return f"+ray_kwargs.ray_init.runtime_env.env_vars.{option.removeprefix('env.')}"
        if option and role == "generation":
            return f"+{POLICY}.rollout.engine_kwargs.{self.config.generation.engine}.{option}"
        return f"+{POLICY}.actor.megatron.override_transformer_config.{option}" if option else name

    def our_kernels(self) -> str:
        engines = self.config.generation.engine, self.config.training.engine
        if engines == ("vllm", "fsdp"):
            return f"Set {SWITCH}."
        moves = [key for engine, key in COVERED.values() if engine not in engines]
        return (
            f"Set {SWITCH}, which needs {' and '.join(moves)}. To try certify's kernels on these "
            f"engines in a run alone, pass {OUR_STACKS}."
        )


def translate(launch: Launch) -> Resolved:
    recipe = VerlRecipe(launch)
    draft, policy = Draft(recipe, launch.overrides), recipe.section(POLICY)
    model = policy.inner("model")
    if (name := model.take("path")).value is None and not draft.overridden("model.name"):
        raise UsageError(f"No model is named. Set {name.key}.")
    draft.put("model.name", name)
    hook = _hook(draft, model)
    variables = recipe.section("ray_kwargs.ray_init.runtime_env.env_vars")
    rollout = policy.inner("rollout")
    switched = switched_stacks(str(rollout.written("name").value), variables)
    draft.put("training.stack", hook or Setting("stock", "training.stack"))
    read_actor(draft, policy.inner("actor"), model)
    read_rollout(draft, rollout, [hook, *switched] if hook else switched)
    draft.environment("generation", variables)
    draft.environment("training", variables)
    policy.skip(INERT)
    draft.finish(policy)
    _loop(draft, recipe)
    if hook:
        _covered(draft)
    complete(draft)
    trainer = recipe.section("trainer")
    nodes, each = trainer.take("nnodes", 1).value, trainer.take("n_gpus_per_node", 8).value
    return assemble(draft, ResolvedVerl, f"{nodes} × {each}")


def _hook(draft: Draft, model: KeyReader) -> Setting | None:
    """The stack, if the job imports our switch."""
    setting = model.take("external_lib", [])
    names = setting.value if isinstance(setting.value, list) else [setting.value]
    if others := [str(name) for name in names if name != HOOK]:
        problem = f"A run does not import {', '.join(others)}, which may change the model."
        fix = suggestion(others[0], [HOOK]).strip() or "Check that it leaves the layers alone."
        draft.add("caution", setting, problem, fix)
        draft.stand_in("a run goes without", {setting.key: replace(setting, value=others)})
    return replace(setting, value="invariant") if HOOK in names else None


def _covered(draft: Draft) -> None:
    for role, (engine, key) in COVERED.items():
        if (setting := draft.settings[f"{role}.engine"]).value != engine:
            problem = f"{HOOK} covers FSDP and vLLM, and not {setting.value}."
            draft.obstacle(setting, problem, f"Set {key}.", OURS)


def _loop(draft: Draft, recipe: VerlRecipe) -> None:
    mode = recipe.section("trainer.v1").take("trainer_mode", "sync")
    lagging = recipe.lagging
    if "async_training" in recipe.tree:
        lagging = lagging or ("fully_async", recipe.place(("async_training",)))
    if lagging:
        setting = Setting(lagging[0], "trainer", lagging[1])
        draft.add("reason", setting, LAGGING, "Train with verl.trainer.main_ppo.", VERL)
    elif mode.value != "sync":
        draft.add("reason", mode, LAGGING, recipe.fix(mode.key, "sync"), VERL)
    if lagging or mode.value != "sync":
        draft.notes.append(SAME_WEIGHTS)
    if (bypass := recipe.section("algorithm.rollout_correction").flag("bypass_mode")).value:
        problem = "The trainer takes generation's logprobs for its own, so a mismatch is not seen."
        draft.add("caution", bypass, problem, recipe.fix(bypass.key, False), VERL)
    if (device := recipe.section("trainer").take("device", "cuda")).value != "cuda":
        draft.unsupported(device, "this kind of device, only CUDA or a CPU", "cuda")
    for name in recipe.tree.keys() - {POLICY}:
        slipped = name in ("actor", "ref") or name.startswith(f"{POLICY}.")
        if slipped or suggestion(name, [POLICY]):
            setting, fix = (
                Setting("...", name, recipe.place((name,))),
                f"Nest its keys under {POLICY}.",
            )
            draft.ignored(setting, "Nothing reads it at the top level.", fix, VERL)
