import io
from pathlib import Path

import pytest
from rich.console import Console

from certify.report.evidence import Evidence
from certify.report.schema import Refit, RoutingFlips, Scope
from certify.views.page import Page, Section
from certify.views.run import run_page, verdict_page
from certify.views.text import print_page
from tests.certify.samples import COMMIT, sample_config, sample_evidence, sample_report

on_both = pytest.mark.parametrize("terminal", [True, False])


def print_report(report, folder, console):
    print_page(run_page(report, folder), console)


def print_verdict(report, folder, console):
    print_page(verdict_page(report, folder), console)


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
    expected += ["stack=invariant", "gloo", "4 layers", "refit: none", "reports/one"]
    assert [part for part in expected if part not in text] == []
    assert ("╭" in text) == terminal


def test_a_log_gets_lines_that_are_not_wrapped():
    error = "the worker died " * 30 + "here"
    report = sample_report(Evidence.from_pairs([]), error=error, sides={}, config={})
    assert f"  reason: {error}" in printed(print_report, report).splitlines()


@pytest.mark.parametrize(("width", "lines"), [(120, 2), (50, 1)])
def test_a_narrow_terminal_gets_a_tables_remarks_underneath(width, lines):
    why = "this dtype is not supported here"
    rows = [("1", "x" * 20, why), ("2", "y", ""), ("3", "z", why)]
    table = Section("Cells", rows, ("cell", "layout", "why"), remarks=True)
    console = Console(file=io.StringIO(), force_terminal=True, color_system=None, width=width)
    print_page(Page("FAILED", "bad", [table]), console)
    text = console.file.getvalue()
    assert text.count(why) == lines and ("cell 1, 3: " in text) == (lines == 1)


def test_the_full_report_adds_the_findings():
    text = printed(print_report, sample_report(sample_evidence(3)))
    assert "batched: 24 compared, 0 mismatched" in text
    assert "position 5, token 201: generation -6.53238344, training -6.53238487" in text
    assert "changed 23 logprobs" in text
    assert "mean error 0.01 over 512" in text
    assert "training kernel calls: linear 1,200" in text
    assert f"{COMMIT} (clean)" in text


def test_steps_refits_routing_ranks_and_settings_are_shown():
    plain = sample_report(sample_evidence())
    facts = {"ranks": ["cpu", "cpu"], "collectives": "gloo", "settings": {"block_size": 16}}
    refit = Refit(step=2, tensors=40, moved=39, differing=["lm_head.weight"], shared=False)
    report = sample_report(
        sample_evidence(),
        scenarios=[{"name": "batched"}, {"name": "batched", "step": 2}],
        config=sample_config(training={"layout": {"tp": 2}}, placement="colocated"),
        sides=plain.sides | {"training": plain.sides["training"].model_copy(update=facts)},
        routing=RoutingFlips(compared=1000, flipped=3, replayed=True),
        refits=[refit],
    )
    text = printed(print_report, report)
    expected = ["batched, step 2: 24 compared", "invariant stack, tp=2", "placement: colocated"]
    expected += ["step 2: 39 of 40 tensors moved; 1 differ: lm_head.weight", "block_size=16"]
    expected += ["3 of 1,000 choices of experts differ, with", "ranks: 2 on cpu, over gloo"]
    assert [part for part in expected if part not in text] == []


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
