"""Sampling and the inference engines, which every framework sets up alike."""

from dataclasses import replace

from certify.core.resolved import Setting
from certify.core.schema import Sampling
from certify.frameworks.common.draft import SIZED, Draft
from certify.frameworks.common.recipe import KeyReader

APART = "the two engines run in processes of their own, and are not colocated"
SAME_WEIGHTS = "both sides have the same weights, though the recipe lets them differ"
LAGGING = "Asynchronous training scores tokens that older weights generated."
# By engine: the variables that choose a stack. The harness sets them, from the stack.
SWITCHES = {
    "vllm": {"CERTIFY_VLLM_INVARIANT": "invariant", "VLLM_BATCH_INVARIANT": "native"},
    "sglang": {"CERTIFY_SGLANG_INVARIANT": "invariant"},
}
SLICES = ("CERTIFY_*ROW_SLICES", "CERTIFY_*EXPERT_SLICES")
# Of both engines' arguments: those that choose among their kernels, or size their memory.
KERNELS = (
    "attention_backend",
    "decode_attention_backend",
    "moe_backend",
    "moe_runner_backend",
    "prefill_attention_backend",
)
SIZES = ("context_length", "gpu_memory_utilization", "max_model_len", "mem_fraction_static")
# Their servers, and inputs other than text.
SERVING = (
    "*_parser",
    "*api_key",
    "log_*",
    "*able_log_*",
    "*mm_*cache*",
    "*timeout",
    "enable_auto_tool_choice",
    "enable_memory_saver",
    "enable_metrics",
    "hf_token",
    "limit_mm_*",
    "mm_*",
    "served_model_name",
    "swap_space",
    "trust_remote_code",
)


def sampling(draft: Draft, settings: dict[str, Setting], length: Setting) -> None:
    """`settings` has those of temperature, top_p and top_k that the recipe gives."""
    for name, setting in settings.items():
        if not (name == "top_k" and setting.value in (0, -1)):  # The engines' ways to say none.
            draft.put(f"sampling.{name}", setting)
    # In a recipe this is a bound. Here every request would yield that many tokens.
    asked, usual = length.place.startswith("Override"), Sampling().max_new_tokens
    if asked or (isinstance(length.value, int) and length.value <= usual):
        draft.put("sampling.max_new_tokens", length)
    elif length.value is not None:
        draft.stand_in(SIZED, {length.key.rpartition(".")[2]: length})


def switched_stacks(engine: str, variables: KeyReader) -> list[Setting]:
    """The stacks that the variables switch on. It takes them out."""
    switches = SWITCHES.get(engine, {})
    given = variables.given(switches)
    variables.skip(SLICES)
    variables.keys = {name: it for name, it in variables.keys.items() if name not in variables.read}
    return [replace(it, value=switches[name]) for name, it in given.items() if str(it.value) != "0"]


def choose_stack(draft: Draft, switched: list[Setting], stock: str = "generation.stack") -> None:
    """`switched` has each stack that the job asks for, and `stock` is the key to ask by."""
    ours = [it for it in switched if it.value == "invariant"]
    draft.put("generation.stack", [*ours, *switched, Setting("stock", stock)][0])
    for setting in switched if ours else ():
        if setting.value != "invariant":
            problem = "certify's kernels refuse to start beside the engine's own invariant mode."
            draft.obstacle(setting, problem, draft.recipe.fix(setting.key), "certify's plugins")


def engine_arguments(draft: Draft, options: dict[str, Setting]) -> None:
    """Pass them on, by the engine's own names."""
    options = dict(options)

    def split(names: tuple[str, ...]) -> dict[str, Setting]:
        return {name: options.pop(name) for name in names if name in options}

    kernels, sizes, mode = split(KERNELS), split(SIZES), split(("mamba_cache_mode",))
    if state := options.get("mamba_ssm_cache_dtype"):
        draft.settings["generation.mamba_state"] = state
    draft.options("generation", options)
    # Where the job itself has our kernels, their plugin refuses these, and so must a run.
    draft.options("generation", kernels, kernels=draft.overridden("generation.stack"))
    draft.stand_in(SIZED, sizes)
    draft.stand_in("no Mamba prefix is cached, in place of", mode)


def own_sampling(options: dict[str, Setting], engine: Setting) -> None:
    """Requests that are built in full take nothing from the checkpoint's generation_config.json."""
    options.setdefault("generation_config", Setting("vllm", "generation_config", engine.place))


def passed_through(section: KeyReader, prefix: str = "") -> dict[str, Setting]:
    """A section that its framework hands to the engine as it is."""
    section.skip(prefix + pattern for pattern in SERVING)
    return section.given(section.unread())
