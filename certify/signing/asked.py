"""Whether a report is of the run that a config asks for: its settings, and its files' contents."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from certify.core.errors import UsageError
from certify.core.maps import leaves, merge
from certify.core.resolved import Resolved
from certify.core.schema import ROLES, Config
from certify.families import presets
from certify.report.schema import Report

# These cannot weaken a run. `device` is held against the device that really ran.
NOT_COMPARED = {"timeout", "explain", "device", *(f"{role}.python" for role in ROLES)}
ABSENT = object()


@dataclass(frozen=True)
class AskedRun:
    config: Config
    digests: Mapping[str, str]  # As in a report's provenance, of the files that are here.
    caveats: Sequence[str] = ()

    @classmethod
    def read(cls, name: str, overrides: Sequence[str]) -> "AskedRun":
        """Read the config and its files. Nothing is downloaded."""
        from certify.inputs.prompts import load_prompts
        from certify.loading import resolve, runnable
        from certify.report.provenance import input_digests

        resolved = runnable(resolve(name, overrides))
        if _is_empty(resolved):
            raise UsageError(
                f"--config {name} holds no setting. Name the config that was to run, "
                "or `default` for the defaults."
            )
        config = resolved.config
        digests = input_digests(config, load_prompts(config.prompts))
        model = config.model
        if model.name in presets():
            return cls(config, digests)
        if not os.path.isdir(os.path.expanduser(model.name)):
            pin = "To pin its weights, pass --require weights_digest=DIGEST"
            return cls(config, digests, [f"the model {model.name} was compared by name. {pin}"])
        from certify.inputs.model import resolve_model, tokenizer_digest, weights_digest

        found = resolve_model(model)
        digests |= {"weights": weights_digest(found), "tokenizer": tokenizer_digest(found)}
        return cls(config, digests)

    def differences(self, report: Report) -> Iterator[str]:
        if report.kind == "dump":
            yield f"a report of kind {report.kind} has no run's config to compare"
            return
        device = self.config.device
        if device not in ("auto", (report.scope.device or "").removesuffix("+server")):
            yield f"the run's device was {report.scope.device}, and the config asks for {device}"
        # A file with the same contents may have any name.
        ignored = NOT_COMPARED | {key.removeprefix("config.") for key in self.digests}
        if not self.config.bench.enabled:
            ignored.add("bench")
        if "weights" in self.digests:
            ignored.add("model.name")
        yield from _differences(ran_config(report), self.config.model_dump(mode="json"), ignored)
        for key, digest in self.digests.items():
            ran, name = report.provenance.digests.get(key), key.removeprefix("config.")
            if ran is None:
                yield f"the run records no {name} file, and the config names one"
            elif ran != digest:
                yield f"the contents of the run's {name} are not those that the config names"


def ran_config(report: Report) -> dict[str, Any]:
    """A key that an older report lacks did not exist yet, and so had its default."""
    if report.kind == "dump":
        return report.config
    return merge(Config().model_dump(mode="json"), report.config)


def same(first: object, second: object) -> bool:
    return first == second and isinstance(first, bool) == isinstance(second, bool)


def spell(value: object) -> str:
    return "absent" if value is ABSENT else f"{json.dumps(value):.200}"


def _is_empty(resolved: Resolved) -> bool:
    """A file that a failed step left empty would otherwise ask for the defaults."""
    from certify.config.tree import read_file

    file = resolved.files[0]
    if any(it.place.startswith(file) for it in resolved.settings.values()):
        return False
    # Overrides may hide all its settings. A pipe cannot be read again to see.
    tree = read_file(Path(file))[0] if os.path.isfile(file) else {}
    return all(value is None for _, value in leaves(tree))


def _differences(ran: Any, asked: Any, ignored: set[str], path: str = "") -> Iterator[str]:
    if path in ignored:
        return
    if isinstance(ran, dict) and isinstance(asked, dict):
        for key in asked | ran:
            inner = f"{path}.{key}" if path else key
            yield from _differences(ran.get(key, ABSENT), asked.get(key, ABSENT), ignored, inner)
    elif not same(ran, asked):
        yield f"the run's {path} was {spell(ran)}, and the config's is {spell(asked)}"
