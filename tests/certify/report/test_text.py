import io
from pathlib import Path

import pytest
from rich.console import Console

from certify.report.evidence import Evidence
from certify.report.schema import Scope
from certify.report.text import print_report, print_verdict
from tests.certify.samples import COMMIT, sample_config, sample_evidence, sample_report

on_both = pytest.mark.parametrize("terminal", [True, False])


def printed(printer, report, terminal=False):
    console = Console(file=io.StringIO(), force_terminal=terminal, color_system=None, width=160)
    printer(report, Path("reports/one"), console)
    return console.file.getvalue()


@on_both
def test_the_verdict_says_what_ran_and_what_did_not(terminal):
    scope = Scope(device="cpu", substitutions=["gloo", "4 layers"], not_covered={"refit": "none"})
    config = sample_config(training={"engine": "megatron", "stack": "stock"})
    report = sample_report(sample_evidence(1024), scope=scope, config=config)
    text = printed(print_verdict, report, terminal)
    expected = ["FAILED", "tiny-dense", "transformers, invariant", "megatron, stock", "cpu"]
    expected += ["48 compared, 1 mismatched", "1,024 ULP, 0.000488 abs", "2.48e-09"]
    expected += [*report.reasons, "gloo", "4 layers", "refit: none", "reports/one"]
    assert [part for part in expected if part not in text] == []
    assert ("╭" in text) == terminal


def test_a_log_gets_lines_that_are_not_wrapped():
    error = "the worker died " * 30 + "here"
    report = sample_report(Evidence.from_pairs([]), error=error, sides={}, config={})
    assert f"  reason: {error}" in printed(print_report, report).splitlines()


def test_the_full_report_adds_the_findings():
    text = printed(print_report, sample_report(sample_evidence(3)))
    assert "batched: 24 compared, 0 mismatched" in text
    assert "position 5, token 201: generation -6.53238344, training -6.53238487" in text
    assert "changed 23 logprobs" in text
    assert "mean error 0.01 over 512" in text
    assert "training: linear 1,200" in text
    assert f"{COMMIT} (clean)" in text


@on_both
def test_text_from_a_report_stays_text(terminal):
    odd = "\x1b[2J\x9b\r\n\u202e[bold]:smile:[/nope]"
    report = sample_report(
        sample_evidence(),
        error=odd,
        scenarios=[{"name": odd}, {"name": "alone"}],
        scope=Scope(device=odd),
    )
    text = printed(print_report, report, terminal)
    assert text.replace("\n", "").isprintable()
    assert text.count(r"\x1b[2J\x9b\r\n\u202e[bold]:smile:[/nope]") == 3
