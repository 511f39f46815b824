"""A failure leads with what a reviewer can act on."""

import re

import pytest

from certify.core.resolved import OUR_KERNELS
from certify.core.schema import ROLES
from certify.localising.experiments import PROCESSING
from certify.localising.trigger import CAUSES, SPANS
from certify.report.divergence import Divergence
from certify.report.read import parse_report
from certify.report.schema import Accuracy
from certify.views.findings import count_rows, lead_rows
from certify.views.fixes import BY_TRIGGER, fixes
from tests.certify.samples import (
    COMMIT,
    certify,
    nudged,
    sample_config,
    sample_evidence,
    sample_report,
    write_run,
)
from tests.end_to_end.command import ROOT

NORM = Divergence(
    layer=1,
    operator="rms_norm",
    inconsistent=["generation"],
    trigger="at 256 rows or more",
    spread=[0, 0.5],
    scenario="alone",
)
MINE = sample_config(generation={"kernels": {"rms_norm": "mine:norm", "rope": "mine:rope"}})
STOCK, NATIVE = (sample_config(**{it: {"stack": s} for it in ROLES}) for s in ("stock", "native"))
RESULTS = "training_logprobs", "training_processed_logprobs", "training_digests"
# Every schedule moves alike, so that no side drifts.
EVIDENCE = nudged(sample_evidence(requests=300), slice(5, None, 11), *RESULTS)


def fixed(divergence, config=MINE, **fields):
    if isinstance(divergence, dict):
        divergence = NORM.model_copy(update=divergence)
    return list(
        fixes(sample_report(sample_evidence(1), divergence=divergence, config=config, **fields))
    )


@pytest.mark.parametrize("command", ["show", "verify", "explain"])
def test_a_failure_leads_with_operator_trigger_kernel_and_fix(tmp_path, capsys, command):
    folder = write_run(tmp_path / "run", ulps=1, divergence=NORM, config=MINE)
    assert certify(capsys, command, folder)[1].splitlines()[1:5] == [
        "  operator: rms_norm in layer 1",
        "  trigger: at 256 rows or more",
        "  kernel: mine:norm replaces rms_norm in generation",
        "  fix: in mine:norm, keep the order of the reduction the same at every row count",
    ]


@pytest.mark.parametrize("form", ["text", "markdown", "html"])
@pytest.mark.parametrize("command", ["show", "verify"])
def test_the_count_is_said_once(tmp_path, capsys, command, form):
    folder = write_run(tmp_path / "run", evidence=EVIDENCE, divergence=NORM, config=MINE)
    out = certify(capsys, command, folder, "--format", form)[1].replace(str(folder), "")
    summary = re.split("</header>|^### |^Divergence", out.split("</head>")[-1], flags=re.M)[0]
    assert len(re.findall(r"\b600\b", summary)) == 1 and "mine:norm" in summary


def test_a_difference_that_moves_no_logprob_is_still_said():
    report = sample_report(nudged(sample_evidence(), 5, "generation_digests"))
    assert list(count_rows(report)) == [
        ("tokens", "48 compared, 0 mismatched, 1 rows mismatched"),
        ("drift", "1 of generation's results changed with the schedule"),
    ]


def test_the_page_has_the_commit_in_its_headline_and_the_divergence_first(tmp_path, capsys):
    folder = write_run(tmp_path / "run", ulps=1, divergence=NORM)
    page = certify(capsys, "show", folder, "--format", "html")[1]
    assert COMMIT[:12] in re.search("<h1>.*</h1>", page)[0]
    titles = ["Divergence", "Path through the layers", "Compared tokens"]
    assert re.findall("<h2>(.*?)</h2>", page)[:3] == titles
    assert COMMIT[:12] not in certify(capsys, "show", folder, "--format", "junit")[1]


def test_a_pass_has_no_fix():
    assert list(lead_rows(sample_report(sample_evidence(), config=MINE))) == []


def test_a_kernel_is_blamed_only_at_the_operator_and_on_the_side_that_strays():
    for change in {"operator": "linear"}, {"inconsistent": ["training"]}:
        divergence = NORM.model_copy(update=change)
        report = sample_report(sample_evidence(1), divergence=divergence, config=MINE)
        assert "mine" not in str(list(lead_rows(report)))


def test_invariant_kernels_are_offered_only_where_they_would_help():
    assert fixed(NORM, STOCK) == fixed(None, STOCK) == [OUR_KERNELS]
    assert fixed(NORM, NATIVE)[1:] == [OUR_KERNELS] and OUR_KERNELS not in fixed(NORM)
    for change, words in [
        ({"notes": ["the gap is far beyond rounding: its results differ by 17%"]}, "not rounding"),
        ({"operator": "prefix_cache", "trigger": "after an update"}, "reset the prefix cache"),
        ({"operator": "refit", "trigger": None}, "whole tensor"),
    ]:
        (fix,) = fixed(change, STOCK)
        assert words in fix


def test_a_server_needs_the_kernels_unless_it_has_another_model():
    report = sample_report(sample_evidence(1)).model_copy(update={"kind": "server"})
    assert "kernels on in the server" in next(fixes(report))
    report = report.model_copy(update={"reasons": ["the server may have another model: ..."]})
    assert list(fixes(report)) == ["set model.name to the weights that the server has loaded"]


def test_a_failure_with_no_operator_has_a_next_step():
    assert "certify explain" in fixed(None)[0]
    assert "certify check" in fixed(None, {}, kind="dump")[0]
    wrong = Accuracy(logprobs="raw", tokens=512, error=1, stock_error=0.02, limit=0.03)
    assert "certify kernels" in next(fixes(sample_report(sample_evidence(), accuracy=[wrong])))


@pytest.mark.parametrize(
    ("trigger", "words"),
    [
        ("at 1 row", "row count"),
        ("at row counts that are no multiple of 8", "row count"),
        ("with the values of the other rows", "no scale"),
        ("with a row's place in the batch", "tails"),
        ("when a row is computed again, after preemption", "cached and new"),
        ("between paged and packed keys", "cached and new"),
        ("with packed sequences", "boundaries"),
        ("at rank 2 or higher of generation", "rank order"),
    ],
)
def test_the_fix_follows_the_trigger(trigger, words):
    assert words in fixed({"trigger": trigger})[0]


def test_each_trigger_that_a_probe_words_has_a_fix():
    spans = [text.format(1, 2) for texts in SPANS.values() for text in texts]
    for trigger in *CAUSES.values(), *spans, *(text for _, text in PROCESSING.values()):
        assert fixed({"trigger": trigger})[0].removeprefix("in mine:norm, ") in BY_TRIGGER.values()


def test_each_released_failure_has_a_fix():
    files = (ROOT / "reports/reference").rglob("report.json")
    reports = [parse_report(file.read_bytes()) for file in files]
    failed = [dict(lead_rows(it)) for it in reports if it.verdict == "FAILED"]
    assert failed and all("fix" in rows for rows in failed)
