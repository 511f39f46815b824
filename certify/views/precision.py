"""The precision audit in words, as rows of a label and a value."""

from collections.abc import Iterator

from certify.report.precision import Formats, ModuleGroup, PrecisionAudit


def precision_rows(audit: PrecisionAudit | None) -> Iterator[tuple[str, str]]:
    for group in audit.modules if audit else ():
        yield group.module, f"{group.place}: {_sides(group)}"


def precision_flags(audit: PrecisionAudit | None) -> Iterator[tuple[str, str]]:
    """What belongs in a summary."""
    if audit is None:
        return
    for group in audit.modules:
        if group.differs:
            yield "precision differs", f"{group.module} of {group.place}: {_sides(group)}"
    for name, why in audit.idle_matchers.items():
        yield "idle matcher", f"{name} {why}"


def _sides(group: ModuleGroup) -> str:
    if group.generation == group.training:
        return _formats(group.training)
    return f"generation {_formats(group.generation)}; training {_formats(group.training)}"


def _formats(formats: Formats | None) -> str:
    if formats is None:
        return "did not report it"
    computes = f", computes in {formats.computes}" if formats.computes else ""
    return f"stores {formats.stores}{computes}"
