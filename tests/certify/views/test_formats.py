import csv
import io
import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt

from certify.report import EVIDENCE_FILE
from certify.report.evidence import PER_SEQUENCE, PER_TOKEN, Evidence
from certify.report.schema import Scope
from certify.views.figures import run_figures
from certify.views.html import html
from certify.views.page import Page, section
from tests.certify.samples import (
    certify,
    nudged,
    sample_config,
    sample_evidence,
    sample_report,
    write_run,
)

ODD = '=1;@SUM(A1) "><img src=x></td>]]> &amp; \\|`[a](b) *c* :smile: www.example.com \x1b\x00\n# é'
SHOWN = ODD.replace("\x1b\x00\n", r"\x1b\x00\n")
FORMATS = "text", "markdown", "html", "junit", "csv"


class Parsed(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def show(tmp_path, capsys):
    def show(form, **fields):
        folder = write_run(tmp_path / str(len(list(tmp_path.iterdir()))), **fields)
        code, out, _ = certify(capsys, "show", folder, "--format", form)
        assert code == 0
        return out

    return show


@pytest.fixture(params=["show", "compare"])
def odd(request, tmp_path, capsys):
    """A command's output in some format, for a run whose every name is `ODD`."""
    fields = {
        "scenarios": [{"name": ODD, "unmet": [ODD]}, {"name": "alone"}],
        "scope": Scope(device=ODD, substitutions=[ODD], not_covered={ODD: ODD}, weights_digest="1"),
        "config": sample_config(model={"name": ODD}),
    }
    folders = [write_run(tmp_path / ODD.replace("/", "").replace("\0", ""), ulps=1, **fields)]
    if request.param == "compare":
        folders.insert(
            0, write_run(tmp_path / "before", scope=Scope(device="", weights_digest="1"))
        )
    return lambda form: certify(capsys, request.param, *folders, "--format", form)[1]


def test_html_is_text_alone_with_nothing_to_run_or_fetch(odd):
    page = odd("html")
    parsed = Parsed(page)
    assert SHOWN in parsed.texts and page.isascii()
    assert not parsed.tags & {"script", "img", "link", "a", "iframe"}
    assert not parsed.attributes & {"src", "href"} and "url(" not in page


def test_markdown_keeps_text_out_of_markup_links_and_mentions(odd):
    rendered = MarkdownIt("commonmark").enable("table").render(odd("markdown"))
    tags = {"h2", "h3", "p", "table", "thead", "tbody", "tr", "th", "td", "code"}
    assert Parsed(rendered).tags <= tags | {"details", "summary"}
    assert ":smile:" in rendered
    assert not re.search(":smile:|@|www", re.sub("<code>.*?</code>", "", rendered))


def test_junit_is_well_formed_whatever_the_names(odd):
    failures = ElementTree.fromstring(odd("junit")).findall(".//failure")
    assert failures and all(failure.text.isprintable() for failure in failures)


@pytest.mark.parametrize("delimiter", ",;")
def test_csv_holds_no_formula(odd, delimiter):
    cells = [
        cell for row in csv.reader(io.StringIO(odd("csv")), delimiter=delimiter) for cell in row
    ]
    assert any("SUM" in cell for cell in cells)
    assert all(cell.isprintable() and not cell.startswith(("=", "@")) for cell in cells)


def test_csv_reads_back_to_the_evidence(show):
    evidence = sample_evidence(3)
    rows = list(csv.DictReader(show("csv", evidence=evidence).splitlines()))
    read = np.array([row["training_logprob"] for row in rows], np.float32)
    assert read.tobytes() == evidence.training_logprobs[evidence.mask].tobytes()
    (bad,) = (row for row in rows if row["mismatched"] == "1")
    assert [bad[key] for key in ("scenario", "sequence", "position", "ulps")] == ["alone", *"553"]


@pytest.mark.parametrize(
    ("fields", "outcomes"),
    [
        ({}, {}),
        ({"ulps": 1}, {"verdict": "failure", "alone": "failure"}),
        ({"ulps": 1, "config": sample_config(tolerance={"gen_kl_error": 0.1})}, {}),
        ({"control": None}, {"verdict": "error"}),
        ({"scope": Scope(device="cpu", not_covered={"graphs": "no GPU"})}, {"graphs": "skipped"}),
    ],
)
def test_junit_is_red_exactly_when_the_run_is(show, fields, outcomes):
    (suite,) = ElementTree.fromstring(show("junit", **fields))
    cases = {case.get("name"): case[0].tag for case in suite.iter("testcase")}
    assert {name: tag for name, tag in cases.items() if tag != "system-out"} == outcomes
    assert suite.get("tests") == str(len(cases))
    assert suite.get("failures") == str(list(outcomes.values()).count("failure"))


@pytest.mark.parametrize("form", FORMATS)
def test_verify_answers_in_every_format(tmp_path, capsys, form):
    code, out, _ = certify(capsys, "verify", write_run(tmp_path / "run", ulps=1), "--format", form)
    assert code == 1 and "the verdict is FAILED" in out
    assert certify(capsys, "verify", write_run(tmp_path / "good"), "--format", form)[0] == 0


@pytest.mark.parametrize("form", FORMATS)
def test_a_run_with_no_tokens_or_no_finite_ones_is_shown(show, form):
    empty = show(form, evidence=Evidence.from_pairs([]), error="out of memory", sides={}, config={})
    assert ("scenario,step" if form == "csv" else "out of memory") in empty
    evidence = sample_evidence()
    evidence = replace(evidence, training_logprobs=np.full_like(evidence.training_logprobs, np.nan))
    assert ("nan" if form == "csv" else "not finite") in show(form, evidence=evidence)


def test_figures_are_not_drawn_from_another_runs_evidence(tmp_path, capsys):
    good, bad = write_run(tmp_path / "good"), write_run(tmp_path / "bad", ulps=1)
    shutil.copy(good / EVIDENCE_FILE, bad)
    code, out, err = certify(capsys, "show", bad, "--format", "html")
    assert (code, out) == (2, "") and "is not the evidence of" in err


def test_the_figures_put_a_mismatch_where_it_is():
    evidence = replace(sample_evidence(5), step=np.array([0, 0, 0, 7, 7, 7]))
    grid, histogram, kl = run_figures(sample_report(evidence), evidence)
    assert (grid.shades["all"], grid.shades["some"]) == ("M2 5H3v1H2z", "")
    assert (grid.rows, grid.columns) == (6, 8)  # The prompts take no room.
    assert grid.row_labels == {0: "batched", 3: "alone"}
    assert [bar.hint for bar in histogram.bars if bar.height] == ["0 ULP: 47", "4 to 7 ULP: 1"]
    assert [(bar.label, bar.height) for bar in kl.bars] == [("0", 0), ("7", 1)]


def test_a_logits_row_that_differs_alone_shows_in_a_shade_of_its_own():
    evidence = nudged(sample_evidence(), 55 + 5, "training_digests")
    grid, *_ = run_figures(sample_report(evidence), evidence)
    assert (grid.shades["other"], list(grid.legend)) == ("M2 5H3v1H2z", ["equal", "other"])


def test_a_short_response_fills_its_row_and_an_empty_one_has_none():
    evidence = sample_evidence(5)
    mask = evidence.mask.copy()
    mask[:11] = mask[55 + 7 :] = False
    evidence = replace(evidence, mask=mask)
    grid, *_ = run_figures(sample_report(evidence), evidence)
    assert (grid.rows, grid.shades["all"]) == (5, "M4 4H6v1H4z")
    assert "4 to 8 compared tokens" in grid.caption and grid.column_labels[4] == "50%"


def test_one_flipped_bit_in_a_million_tokens_shows_on_a_small_page():
    arrays = {name: np.ones(10**6, dtype) for name, dtype in PER_TOKEN.items()}
    arrays |= {name: np.zeros(1000, dtype) for name, dtype in PER_SEQUENCE.items()}
    equal = Evidence(offsets=np.arange(1001) * 1000, **arrays | {"step": np.arange(1000)})
    evidence = nudged(equal, 654_321, "training_logprobs")
    figures = grid, _, kl = run_figures(sample_report(evidence), evidence)
    assert grid.shades["some"] == f"M51 {654 // 13}H52v1H51z"  # Token 321 of 1,000, in 160.
    assert [bar.hint[:9] for bar in kl.bars if bar.height] == ["step 654:"]
    assert len(html(Page("FAILED", "bad", [section("Summary", [])], figures=figures))) < 50_000


def test_a_long_section_says_what_it_leaves_out():
    rows = section("Changes", [("a", "b", "c")] * 1200, ("x", "y", "z")).rows
    assert (len(rows), rows[-1]) == (201, ("...", "and 1,000 more: see --json", ""))
