"""What `run` refuses before it loads a model, as far as that needs no torch and no network."""

import re
from collections.abc import Callable
from functools import partial
from importlib import metadata
from importlib.util import find_spec

from certify.core.checkpoint import GENERATION_CONFIG, check_weights
from certify.core.errors import UsageError
from certify.core.limits import limits_of
from certify.core.resolved import Finding, Kind, Resolved, Setting
from certify.core.schema import ROLES, Config, Role
from certify.core.wording import suggestion
from certify.inputs import sampling
from certify.inputs.experts import has_experts
from certify.inputs.model import is_from_hub, known_model
from certify.inputs.prompts import load_prompts
from certify.precision.assignment import assign
from certify.precision.recipe import PrecisionFile, locate_recipe
from certify.protocol import Model, Rank, Setup
from certify.running.support import check_capabilities, check_config, check_prompt
from certify.scenarios.timing import check_workload

SAMPLING_SOURCE = "vLLM 0.35.0's servers, Transformers' generate(), and NeMo RL issue 3497"


class Refusals:
    def __init__(self, resolved: Resolved) -> None:
        self.resolved, self.config = resolved, resolved.config
        self.findings: list[Finding] = []
        self.model: Model | None = None
        self.model_seen = True  # Or seen to be missing.
        self._try(self._find_model, "model.name")
        self._try(partial(check_config, self.config, probe=False))
        self._try(self._prompts, "prompts")
        self._try(self._precision_file, "precision.recipe")
        self._try(self._sampling, "model.name")
        if self.model:
            self._try(partial(_fits_the_model, self.config, self.model))
        for role in ROLES:
            self._try(partial(self._engine, role), f"{role}.engine")
        if self.model:
            self._try(partial(_weights, self.model), "model.name")

    def _try(self, check: Callable[[], object], name: str = "", where: str = "") -> None:
        """A refusal that holds only in some places is a caution, which starts with `where`."""
        try:
            check()
        except UsageError as error:
            kind: Kind = "caution" if where else "unsupported"
            fix = self.resolved.origins(str(error)).strip()
            self._add(kind, self._named(str(error), name), f"{where}{error}", fix)

    def _named(self, message: str, name: str) -> Setting:
        """The first setting that the message names, or else the one of that name."""
        settings = self.resolved.settings
        words = (word.rstrip(".") for word in re.findall(r"\w+\.[\w.]+|\w+(?==)", message))
        key = next((word for word in words if word in settings), name)
        return settings.get(key) or Setting(None, "config")

    def _add(self, kind: Kind, setting: Setting, problem: str, fix: str = "") -> None:
        known = {it.setting.key for it in self.resolved.findings if it.kind == "unsupported"}
        if setting.key not in known and problem not in {it.problem for it in self.findings}:
            self.findings.append(Finding(kind, setting, problem, fix))

    def _find_model(self) -> None:
        self.model, name = known_model(self.config.model), self.config.model.name
        if self.model is None:
            self.model_seen = False
            problem = (
                "It is not in the hub's cache, so its family, its sizes and its sampling defaults "
                "were not checked."
            )
            fix = f"Run `hf download {name} config.json {GENERATION_CONFIG}`, and check again."
            self._add("caution", self.resolved.settings["model.name"], problem, fix)

    def _prompts(self) -> None:
        prompts = load_prompts(self.config.prompts)
        described = self.model.config if self.model else {}
        vocabulary, context = map(described.get, ("vocab_size", "max_position_embeddings"))
        if isinstance(vocabulary, int) and isinstance(context, int):
            for number, prompt in enumerate(prompts, 1):
                if ids := [token for token in prompt if isinstance(token, int)]:
                    check_prompt(self.config, number, ids, vocabulary, context)

    def _precision_file(self) -> None:
        if (file := self.config.precision.recipe) is not None:
            PrecisionFile(locate_recipe(file))
            if self.model:
                assign(self.config.precision, self.model).check(self.config)

    def _sampling(self) -> None:
        config, settings = self.config, self.resolved.settings
        for it in sampling.unasked(config, self.model):
            setting = Setting(it.value, it.name, str(it.file))
            if it.file is None:
                given = f"generation.options.{sampling.OVERRIDE}"
                setting = settings.get(given) or settings[f"{given}.{it.name}"]
            words = sampling.problem(config, it), sampling.fix(config, it, self.resolved.key)
            kind: Kind = "caution" if it.harmless else "reason"
            self.findings.append(Finding(kind, setting, *words, SAMPLING_SOURCE))
        if self.model and sampling.is_unread(config, self.model):
            problem = f"The hub's cache lacks its {GENERATION_CONFIG}, which may add a penalty."
            fix = f"Run `hf download {self.model.name} {GENERATION_CONFIG}`, and check again."
            self._add("caution", settings["model.name"], problem, fix)

    def _engine(self, role: Role) -> None:
        config, side, key = self.config, self.config.side(role), f"{role}.engine"
        _require_engine(side.engine)
        if (limits := limits_of(side.harness)) is None:
            problem = f"Only a run can ask {side.engine} what it supports."
            self._add("caution", self.resolved.settings[key], problem)
            return
        model = self.model or Model(config.model.name, {}, None, None)
        setup = Setup(config, role, model, Rank(count=side.layout.ranks))
        check = {name: partial(function, setup) for name, function in limits.checks.items()}
        can = limits.capabilities(setup)
        self._try(partial(check_capabilities, config, role, can))
        if role not in can.roles:
            return
        self._try(check["settings"], key)
        if side.python:
            problem = "The versions in that interpreter were not checked."
            self._add("caution", self.resolved.settings[f"{role}.python"], problem)
        else:
            # An install without torch is a gate, and the run happens elsewhere.
            where = "" if find_spec("torch") else "To run it here: "
            self._try(check["installed"], key, where)
        if self.model:
            self._try(check["model"], "model.name")
        if config.device != "cuda":
            self._try(check["cpu"], key, where="" if config.device == "cpu" else "Without a GPU: ")


def _weights(model: Model) -> None:
    """A run downloads those of a hub model."""
    if model.folder and model.synthetic_seed is None and not is_from_hub(model):
        check_weights(model.folder)


def _fits_the_model(config: Config, model: Model) -> None:
    if config.router_replay and not has_experts(config):
        raise UsageError(f"router_replay=true, but {model.name} has no experts. Unset it.")
    new, context = config.sampling.max_new_tokens, model.config.get("max_position_embeddings")
    if isinstance(context, int) and new >= context:
        raise UsageError(
            f"sampling.max_new_tokens={new} outgrows the model's context of {context}. Lower it."
        )
    if config.bench.enabled:
        check_workload(config, model)


def _require_engine(name: str) -> None:
    names = sorted(metadata.entry_points(group="certify.harnesses").names)
    if ":" not in name and name not in names:
        raise UsageError(
            f"There is no such engine.{suggestion(name, names)} "
            f"Use {', '.join(names)}, or package.module:Class."
        )
