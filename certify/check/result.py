"""What `certify check` answers."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from certify.check.refusals import Refusals
from certify.check.rules import apply_rules
from certify.config.tree import read_file
from certify.core.errors import UsageError
from certify.core.resolved import Finding, Kind, Resolved, Setting
from certify.core.schema import ROLES, Precision

KINDS: dict[Kind, str] = {  # Their names in the document.
    "reason": "reasons",
    "ignored": "ignored",
    "unsupported": "unsupported",
    "caution": "cautions",
}
SHARED = ("model.name", "placement", "lora.", "router_replay", "sampling.")


class Check:
    def __init__(self, resolved: Resolved) -> None:
        self.resolved = resolved
        _require_content(resolved)
        refusals = Refusals(resolved)
        self.model_seen = refusals.model_seen
        findings = [*apply_rules(resolved), *resolved.findings, *refusals.findings]
        self.findings = {kind: [it for it in findings if it.kind == kind] for kind in KINDS}
        self.passed = all(finding.kind == "caution" for finding in findings)
        self.sides = {role: _side(resolved, role) for role in ROLES}
        self.shared = {k: v for k, v in resolved.settings.items() if k.startswith(SHARED)}

    def document(self) -> dict[str, Any]:
        tables = {str(role): side for role, side in self.sides.items()} | {"shared": self.shared}
        return {
            "passed": self.passed,
            "model_seen": self.model_seen,
            "files": self.resolved.files,
            **{name: list(map(_flat, self.findings[kind])) for kind, name in KINDS.items()},
            **{name: {k: asdict(v) for k, v in table.items()} for name, table in tables.items()},
            "substitutions": self.resolved.notes,
            "config": self.resolved.config.model_dump(mode="json"),
        }


def _require_content(resolved: Resolved) -> None:
    """A recipe that lost its content would otherwise pass, as the default config."""
    for file in resolved.files if not resolved.is_recipe else ():
        if os.path.isfile(file) and not read_file(Path(file))[0]:
            raise UsageError(f"{file} is empty, so there is nothing to check. Copy it again.")


def _side(resolved: Resolved, role: str) -> dict[str, Setting]:
    settings, prefix = resolved.settings, f"{role}."
    own = {
        name.removeprefix(prefix): it for name, it in settings.items() if name.startswith(prefix)
    }
    # What a recipe says of one side says nothing of the other.
    for name in Precision.model_fields:
        if not any(f"{side}.{name}" in settings for side in ROLES):
            own[name] = settings[f"precision.{name}"]
    return own


def _flat(finding: Finding) -> dict[str, Any]:
    words = {name: getattr(finding, name) for name in ("problem", "fix", "source")}
    return asdict(finding.setting) | words
