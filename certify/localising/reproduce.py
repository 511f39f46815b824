"""Show a recorded failure again, with today's code: on the saved call, or else by a new run."""

import os
from collections import defaultdict
from pathlib import Path

from certify.config.build import build_config
from certify.config.tree import Places
from certify.core.errors import UsageError
from certify.core.schema import ROLES, Config
from certify.localising.search import INPUTS
from certify.localising.trigger import probed_trigger, varies
from certify.protocol import KernelWorker, Model
from certify.report import REPORT_FILE
from certify.report.divergence import Divergence
from certify.report.schema import Report
from certify.running.checkers import checkers
from certify.running.display import Display


def recorded_config(report: Report, folder: Path) -> Config:
    """The run's own config, set to localise whatever differs."""
    if report.kind == "server":
        raise UsageError(
            f"{folder} is of a running server, which cannot be traced. Run the same engine with "
            "generation.engine in place of generation.url, and explain that folder."
        )
    if report.kind != "run":
        raise UsageError(
            f"{folder} holds recorded logprobs, and no engine to trace. "
            "Run the job's recipe with `certify run`, and explain that folder."
        )
    file = str(folder / REPORT_FILE)
    places: Places = defaultdict(lambda: file, {(): file})
    return build_config(report.config | {"explain": True, "tolerance": None}, places)


def named_code(config: Config) -> list[str]:
    """The settings by which a config chooses what code runs."""
    found = ["model.trust_remote_code=true"] * config.model.trust_remote_code
    for role in ROLES:
        side = config.side(role)
        settings = {f"kernels.{operator}": target for operator, target in side.kernels.items()}
        settings |= {"python": side.python or "", "engine": side.engine * (":" in side.engine)}
        found += [f"{role}.{key}={value}" for key, value in settings.items() if value]
        found += [f"{role}.options.{key}" for key in side.options]
    return found


def recall(config: Config, divergence: Divergence, folder: Path, display: Display) -> str | None:
    """How the saved call shows the fault. None proves no fix: the fault may need the model."""
    if (own := divergence.standalone) is None:
        return None
    if not os.path.isfile(path := folder / INPUTS.format(own)):
        return None
    saved = path.read_bytes()
    roles = [
        role
        for role in ROLES
        if config.side(role).stack == "invariant"
        or divergence.operator in config.side(role).kernels
    ]
    if own in (divergence.inconsistent or ()):
        roles = [own]
    unloaded = Model(config.model.name, {}, None, None)
    with checkers(config, unloaded, roles, display) as sides, display.stage("calling the operator"):
        findings = {role: side.ask(KernelWorker.recall, saved) for role, side in sides.items()}
    for role, each in findings.items():
        if varies(each):
            return f"{role}'s kernel changes its bits {probed_trigger(each, other_is_steady=False)}"
    results = (each["bits"] for each in findings.values())
    if differing := sum(len(set(row)) > 1 for row in zip(*results, strict=True)):
        return f"the sides' kernels differ on {differing:,} rows of the saved call"
    return None
