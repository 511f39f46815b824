"""`check` on a framework's own arguments."""

import json
import re

from certify.core.errors import UsageError
from certify.loading import resolve
from tests.certify.samples import certify

FAILING = ("reasons", "ignored", "unsupported")


def check(capsys, framework, arguments, *ours):
    code, out, _ = certify(
        capsys, "check", *ours, "--json", "--framework", framework, "--", *arguments
    )
    return code, json.loads(out)


def failing(document):
    return [finding["key"] for kind in FAILING for finding in document[kind]]


def fix_of(document, key):
    """What the first fix for that key tells to set."""
    findings = (it for kind in FAILING for it in document[kind] if it["key"] == key)
    return re.match(r"Set (\S+?)\.?(\s|$)", next(findings)["fix"])[1]


def account(framework, arguments, *overrides):
    """Everything that a run would do, say or refuse."""
    resolved = resolve(None, overrides, framework, arguments)
    findings = [(it.kind, it.setting.key) for it in resolved.findings]
    return resolved.config, resolved.notes, findings


def refusals(framework, launches):
    """How many are refused as bad input. Any other error is raised."""
    count = 0
    for arguments in launches:
        try:
            resolve(None, (), framework, arguments)
        except UsageError:
            count += 1
    return count
