"""A page's cases as JUnit XML."""

from collections import Counter
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from certify.core.wording import printable
from certify.views.page import Page


def junit(page: Page, command: str) -> str:
    """`printable` spells out the characters that XML cannot hold."""
    outcomes = Counter(case.outcome for case in page.cases)
    totals = {
        "name": printable(f"certify {command}: {page.subject}"),
        "tests": str(len(page.cases)),
        "failures": str(outcomes["failure"]),
        "errors": str(outcomes["error"]),
        "skipped": str(outcomes["skipped"]),
    }
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", totals)
    for case in page.cases:
        element = SubElement(suite, "testcase", classname=totals["name"], name=printable(case.name))
        message = printable(case.message)
        if case.outcome == "passed":
            SubElement(element, "system-out").text = message
        else:
            SubElement(element, case.outcome, message=message).text = message
    if page.note:
        SubElement(suite, "system-out").text = page.note
    indent(root)
    return tostring(root, "us-ascii", xml_declaration=True).decode() + "\n"
