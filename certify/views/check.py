"""The page of `check`."""

from collections.abc import Iterator

from certify.check.result import KINDS, Check
from certify.core.resolved import Finding, Kind, Setting
from certify.core.schema import ROLES
from certify.core.wording import spelt
from certify.views.page import Page, Row, Section, Tone

TITLES: dict[Kind, str] = {
    "caution": "Cautions",
    "unsupported": "What `certify run` refuses",
    "ignored": "Ignored in silence",
    "reason": "Why it cannot be bitwise",
}
PROOF = "Only `certify run` can show that the bits are equal."


def check_page(check: Check) -> Page:
    summary = [(f"file {n}", file) for n, file in enumerate(check.resolved.files, 1)]
    summary += [(name, str(len(check.findings[kind]))) for kind, name in KINDS.items()]
    shared = [(name, spelt(it.value), _place(check, it)) for name, it in check.shared.items()]
    sections = [
        Section("Summary", summary),
        Section("Each side", list(_side_by_side(check)), ("setting", *ROLES, "from")),
        Section("Both sides", shared, ("setting", "value", "from")),
        Section(
            "What a run would change", [tuple(it.split(": ", 1)) for it in check.resolved.notes]
        ),
    ]
    for kind, title in TITLES.items():
        sections.append(
            Section(title, [r for it in check.findings[kind] for r in _rows(check, it)])
        )
    unseen = "" if check.model_seen else " (MODEL NOT SEEN)"
    if check.passed:
        tone: Tone = "good" if check.model_seen else "warning"
        return Page(f"NO KNOWN OBSTACLE{unseen}", tone, sections, note=PROOF)
    headline = "NOT BITWISE" if check.findings["reason"] else "NEEDS CHANGES"
    return Page(headline + unseen, "bad", sections)


def _side_by_side(check: Check) -> Iterator[Row]:
    names = dict.fromkeys(name for side in check.sides.values() for name in side)
    for name in sorted(names, key=lambda name: name.startswith("options.")):
        pair = [side.get(name) for side in check.sides.values()]
        if any(it and it.value is not None for it in pair):
            places = dict.fromkeys(_place(check, it) for it in pair if it)
            values = (spelt(it.value) if it else "-" for it in pair)
            yield name.removeprefix("options."), *values, " | ".join(places)


def _rows(check: Check, finding: Finding) -> Iterator[Row]:
    setting = finding.setting
    yield "key", f"{setting.key}={spelt(setting.value)} ({_place(check, setting)})"
    yield "  why", finding.problem
    if finding.fix:
        yield "  fix", finding.fix
    if finding.source:
        yield "  source", finding.source


def _place(check: Check, setting: Setting) -> str:
    """In a table, a file goes by its number in the summary."""
    for number, file in enumerate(check.resolved.files, 1):
        if setting.place.startswith(f"{file}, line "):
            return setting.place.replace(f"{file}, line ", f"file {number}:", 1)
    return "override" if setting.place.startswith("Override") else setting.place
