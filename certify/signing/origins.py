"""Whether the code that ran is the commit's, by what the run recorded of its imports."""

from collections.abc import Iterator

from certify.core.schema import ROLES
from certify.core.wording import some
from certify.report.schema import Import, Report

MAX_NAMED = 5


def other_versions(report: Report) -> Iterator[str]:
    """Each package that the commit holds, and that ran in another version."""
    for it in report.provenance.imports or ():
        where = f"{it.name} was imported from {it.path}"
        if it.in_commit == "differs":
            yield (
                f"the commit holds another version of {some(it.differing, MAX_NAMED)} than the "
                f"one that ran: {where}. Install the commit's code, and run again"
            )
        elif it.in_commit == "same" and not _against_the_source(report, it):
            yield f"another version of the checkout ran: {where}, at commit {it.compared_with}"


def left_open(report: Report) -> Iterator[str]:
    """What the commit does not account for."""
    imports = report.provenance.imports
    if imports is None:
        return
    if all(it.in_commit == "absent" for it in imports):
        yield "none of the code that ran came from the commit"
    named = _named_modules(report)
    for it in imports:
        if not _against_the_source(report, it):
            yield f"{it.name} at {it.path} was not compared: its rank ran outside the checkout"
        elif it.in_commit == "absent" and any(f"{m}.".startswith(f"{it.name}.") for m in named):
            yield f"the commit does not hold {it.name}, which was imported from {it.path}"
        if it.not_compared:
            yield f"the commit has no source to compare with {some(it.not_compared, MAX_NAMED)}"


def _against_the_source(report: Report, package: Import) -> bool:
    """A rank on another node may stand in another checkout."""
    source = report.provenance.source
    return source is None or package.compared_with == source.commit


def _named_modules(report: Report) -> set[str]:
    """Those of the replaced kernels, and of an engine that is the user's own."""
    targets = [report.setting(f"{role}.engine") for role in ROLES]
    for role in ROLES:
        kernels = report.setting(f"{role}.kernels")
        targets += kernels.values() if isinstance(kernels, dict) else ()
    return {it.partition(":")[0] for it in targets if isinstance(it, str) and ":" in it}
