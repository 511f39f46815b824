"""What `certify check` answers, as a document and as a page."""

import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from certify.check.refusals import Refusals
from certify.check.rules import apply_rules
from certify.config.resolved import Finding, Kind, Resolved, Setting
from certify.config.tree import read_file
from certify.core.errors import UsageError
from certify.core.schema import ROLES, Precision
from certify.frameworks.nemo_rl.draft import spelt
from certify.views.page import Page, Row, Section, Tone

# Each kind's name in the document, and its title on the page.
KINDS: dict[Kind, tuple[str, str]] = {
    "reason": ("reasons", "Why it cannot be bitwise"),
    "ignored": ("ignored", "Ignored in silence"),
    "unsupported": ("unsupported", "What `certify run` refuses"),
    "caution": ("cautions", "Cautions"),
}
SHARED = ("model.name", "placement", "router_replay", "sampling.")
PROOF = "Only `certify run` can show that the bits are equal."


class Check:
    def __init__(self, resolved: Resolved) -> None:
        self.resolved = resolved
        _require_content(resolved)
        refusals = Refusals(resolved)
        self.model_seen = refusals.model_seen
        findings = [*resolved.findings, *apply_rules(resolved), *refusals.findings]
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
            **{name: list(map(_flat, self.findings[kind])) for kind, (name, _) in KINDS.items()},
            **{name: {k: asdict(v) for k, v in table.items()} for name, table in tables.items()},
            "substitutions": self.resolved.notes,
            "config": self.resolved.config.model_dump(mode="json"),
        }

    def page(self) -> Page:
        summary = [(f"file {n}", file) for n, file in enumerate(self.resolved.files, 1)]
        summary += [(name, str(len(self.findings[kind]))) for kind, (name, _) in KINDS.items()]
        shared = [(name, spelt(it.value), self._place(it)) for name, it in self.shared.items()]
        sections = [
            Section("Summary", summary),
            Section("Each side", list(self._side_by_side()), ("setting", *ROLES, "from")),
            Section("Both sides", shared, ("setting", "value", "from")),
            Section(
                "What a run would change", [tuple(it.split(": ", 1)) for it in self.resolved.notes]
            ),
        ]
        for kind, (_, title) in reversed(KINDS.items()):
            sections.append(
                Section(title, [r for it in self.findings[kind] for r in self._rows(it)])
            )
        unseen = "" if self.model_seen else " (MODEL NOT SEEN)"
        if self.passed:
            tone: Tone = "good" if self.model_seen else "warning"
            return Page(f"NO KNOWN OBSTACLE{unseen}", tone, sections, note=PROOF)
        headline = "NOT BITWISE" if self.findings["reason"] else "NEEDS CHANGES"
        return Page(headline + unseen, "bad", sections)

    def _side_by_side(self) -> Iterator[Row]:
        names = dict.fromkeys(name for side in self.sides.values() for name in side)
        for name in sorted(names, key=lambda name: name.startswith("options.")):
            pair = [side.get(name) for side in self.sides.values()]
            if any(it and it.value is not None for it in pair):
                places = dict.fromkeys(self._place(it) for it in pair if it)
                values = (spelt(it.value) if it else "-" for it in pair)
                yield name.removeprefix("options."), *values, " | ".join(places)

    def _rows(self, finding: Finding) -> Iterator[Row]:
        setting = finding.setting
        yield "key", f"{setting.key}={spelt(setting.value)} ({self._place(setting)})"
        yield "  why", finding.problem
        if finding.fix:
            yield "  fix", finding.fix
        if finding.source:
            yield "  source", finding.source

    def _place(self, setting: Setting) -> str:
        """In a table, a file goes by its number in the summary."""
        for number, file in enumerate(self.resolved.files, 1):
            if setting.place.startswith(f"{file}, line "):
                return setting.place.replace(f"{file}, line ", f"file {number}:", 1)
        return "override" if setting.place.startswith("Override") else setting.place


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
