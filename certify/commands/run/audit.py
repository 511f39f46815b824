"""Set what the engines report of their modules against each other, and against the recipe."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

from certify.core.schema import ROLES, Role
from certify.core.wording import ranges
from certify.precision.assignment import Assignment
from certify.protocol import Fp8, SideFacts
from certify.report.precision import Formats, ModuleGroup, PrecisionAudit

QUANTISED = re.compile("mxfp8|blockwise")


def audit(assignment: Assignment, facts: Mapping[Role, list[list[SideFacts]]]) -> PrecisionAudit:
    """`facts` holds those of every rank, for each time that the side was loaded."""
    sides = {role: _merge(chain.from_iterable(facts[role])) for role in ROLES}
    alike = defaultdict(list)
    for path in sides["training"] | sides["generation"]:
        _, _, layer, module = path.split(".", 3)
        alike[module, sides["generation"].get(path), sides["training"].get(path)].append(int(layer))
    groups = [
        ModuleGroup(
            module=module,
            layers=ranges(set(layers)),
            generation=generation,
            training=training,
            differs=None not in (generation, training) and generation != training,
        )
        for (module, generation, training), layers in alike.items()
    ]
    unapplied: dict[str, list[str]] = {
        role: list(_unapplied(assignment.fp8.get(role), sides[role])) for role in ROLES
    }
    return PrecisionAudit(
        modules=sorted(groups, key=lambda group: group.module),
        idle_matchers=assignment.idle_matchers,
        unapplied={role: paths for role, paths in unapplied.items() if paths},
    )


def _merge(ranks: Iterable[SideFacts]) -> dict[str, Formats]:
    seen = defaultdict(list)
    for facts in ranks:
        for path, formats in facts.precision.items():
            seen[path].append(formats)
    return {
        path: Formats(
            stores="+".join(sorted({stores for stores, _ in formats})),
            computes="+".join(sorted({computes for _, computes in formats if computes})) or None,
        )
        for path, formats in seen.items()
    }


def _unapplied(plan: Fp8 | None, seen: Mapping[str, Formats]) -> Iterator[str]:
    planned = plan.modules if plan else {}
    for path, stores in planned.items():
        if plan and seen.get(path) != Formats(stores=stores, computes=plan.format):
            yield path
    for path, formats in seen.items():
        if path not in planned and QUANTISED.search(f"{formats.stores} {formats.computes}"):
            yield path
