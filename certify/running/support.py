"""Refuse a setting that would otherwise be ignored, before any model loads."""

import re
import shutil
import subprocess
from collections.abc import Sequence
from operator import attrgetter

from certify.core.errors import UsageError
from certify.core.schema import ROLES, Config, Layout, Role
from certify.core.wording import spelt
from certify.protocol import Capabilities
from certify.scenarios.suites import SUITES


def check_config(config: Config, probe: bool = True) -> None:
    """What can be refused without asking an engine. Only `probe` starts a side's interpreter."""
    _require("suite", config.suite, list(SUITES), "this release")
    precision = config.precision
    if precision.recipe is None and (precision.first_layers_bf16 or precision.last_layers_bf16):
        raise UsageError(
            "precision.first_layers_bf16 and last_layers_bf16 exempt layers from a recipe, but "
            "precision.recipe is not set. Set it, or leave them at 0."
        )
    if config.training.url is not None:
        raise UsageError("training.url is not supported: a server only generates. Remove it.")
    if config.generation.url is not None:
        _check_url(config.generation.url)
        _require("placement", config.placement, ["dedicated"], "generation.url")
    if config.placement == "colocated":
        _check_colocated(config)
    for role in ROLES:
        _check_layout(role, config.side(role).layout)
        if python := config.side(role).python:
            _check_interpreter(f"{role}.python={python}", python, probe)


def check_capabilities(config: Config, role: Role, can: Capabilities) -> None:
    side = config.side(role)
    engine = f"{role}.url" if side.url else f"{role}.engine={side.engine}"
    if role not in can.roles:
        raise UsageError(f"{engine} can only be used for {' and '.join(can.roles)}.")
    _require(f"{role}.stack", side.stack, can.stacks, engine)
    _require("precision.dtype", config.precision.dtype, can.dtypes, engine)
    _require("placement", config.placement, can.placements, engine)
    for key, default in Layout():
        if key not in can.parallelism:
            valid = [1, None] if key == "dp" else [default]
            _require(f"{role}.layout.{key}", getattr(side.layout, key), valid, engine)
    if not can.recipes:
        _require("precision.recipe", config.precision.recipe, [None], engine)
    if not can.router_replay:
        _require("router_replay", config.router_replay, [False], engine)
    if not can.top_k_with_top_p and config.sampling.top_k:
        by = f"{engine} together with sampling.top_k, under stack={side.stack}"
        _require("sampling.top_p", config.sampling.top_p, [1.0], by)
    if role == "training" and config.lora and not can.adapters:
        raise UsageError(f"lora is not supported by {engine}. Use fsdp or transformers.")
    if not can.updates:
        _require("steps", config.steps, [0], engine)


def check_prompt(
    config: Config, number: int, tokens: Sequence[int], vocabulary: int, context: int
) -> None:
    new = config.sampling.max_new_tokens
    where = f"Prompt {number} of {config.prompts or 'the built-in prompts'}"
    if not tokens:
        raise UsageError(f"{where} has no tokens. Remove it.")
    if max(tokens) >= vocabulary:
        raise UsageError(
            f"{where} holds the token id {max(tokens)}, but the model's vocabulary ends at "
            f"{vocabulary - 1}. Use ids from this model's tokenizer."
        )
    if len(tokens) + new > context:
        raise UsageError(
            f"{where} has {len(tokens)} tokens, and with sampling.max_new_tokens={new} it "
            f"outgrows the model's context of {context}. Shorten either."
        )


def _check_url(url: str) -> None:
    """The message leaves the URL out, since it may hold a secret."""
    if re.search("[@?#]", url):
        raise UsageError(
            "generation.url has credentials or a query, which would go into the report. Remove "
            "them, and put the API key in CERTIFY_SERVER_API_KEY."
        )
    match = re.fullmatch(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:(\d{1,5}))?(/[!-~]*)?", url)
    if not match or int(match[3] or 0) >= 2**16:
        raise UsageError("generation.url is no HTTP address. Write it as http://127.0.0.1:8000.")


def _check_layout(role: Role, layout: Layout) -> None:
    if role == "generation" and layout.cp > 1:
        raise UsageError("Only training has context parallelism. Set generation.layout.cp=1.")
    if layout.dp and (stage := layout.ranks // layout.pp) % (layout.ep * layout.etp):
        factors = "tp × cp × dp" if layout.cp > 1 else "tp × dp"
        raise UsageError(
            f"{role}.layout has {factors} = {stage} ranks in a stage, which "
            f"ep × etp = {layout.ep * layout.etp} does not divide. Set dp to null."
        )


def _check_colocated(config: Config) -> None:
    """Colocated sides share their processes, and so whatever belongs to a process."""
    keys = {
        "engine": "engine",
        "stack": "stack",
        "python": "python",
        "kernels": "kernels",
        "options.env": "environment",
        "layout's number of ranks": "layout.ranks",
    }
    for key, attribute in keys.items():
        generation, training = (attrgetter(attribute)(config.side(role)) for role in ROLES)
        if generation != training:
            raise UsageError(
                f"generation.{key} ({generation}) would be ignored: with placement=colocated, "
                f"generation runs in training's processes, where it is {training}. Make them "
                "equal, or use placement=dedicated."
            )


def _require(key: str, value: object, valid: Sequence[object], by: str) -> None:
    if value not in valid:
        choices = " or ".join(map(spelt, valid))
        raise UsageError(f"{key}={spelt(value)} is not supported by {by}. Use {choices}.")


def _check_interpreter(setting: str, python: str, probe: bool) -> None:
    if shutil.which(python) is None:
        raise UsageError(f"{setting} is not an executable file. Name a Python interpreter.")
    command = [python, "-Pc", "import certify.running.serve"]
    if probe and subprocess.run(command, capture_output=True).returncode:
        raise UsageError(f"{setting} cannot import certify. Install certify there as well.")
