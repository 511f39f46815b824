"""The page of `compare`."""

import re
from collections.abc import Iterator, Sequence

from certify.commands.compare.changes import Change
from certify.commands.compare.history import Bits, Entry, History, Pairing, Parity
from certify.commands.compare.movement import Moved, MovedToken, TokenState
from certify.core.wording import some
from certify.report.bench import Spread
from certify.views import words
from certify.views.findings import other_reasons, place_rows
from certify.views.page import Case, Page, Row, Section, Tone, section
from certify.views.words import SHORT

PARITY: dict[Parity, str] = {
    "holds": "holds",
    "restored": "restored",
    "tolerated": "within tolerance, not bitwise",
    "weakened": "no longer bitwise",
    "broken": "broken",
    "still_broken": "still broken",
    "unknown": "unknown",
    "not_comparable": "not comparable",
}
BITS: dict[Bits, str] = {
    "same": "the same",
    "same_where_shared": "the same where both runs have them",
    "moved": "moved",
    "not_comparable": "not comparable",
}
MAX_CAUSES = 6


def history_page(history: History) -> Page:
    if history.problems:
        rows = [("problem", problem) for problem in history.problems]
        cases = [Case("signatures", "failure", "; ".join(history.problems))]
        records = [("field", "value"), *rows]
        return Page("NOT VERIFIED", "bad", [section("Summary", rows)], "", cases, records=records)
    pairing = history.focus
    before, after = history.runs[pairing.before], history.runs[pairing.after]
    sections = [
        section("Summary", _summary(history, pairing)),
        _timeline(history),
        section("Results", _results(before, after), ("", "before", "after"), detail=True),
        section("Changes", map(_change, pairing.changes), ("group", "key", "before", "after")),
        section("Tax against stock", _taxes(pairing), ("work", "before", "after", "change")),
        section("Speed", _speed(pairing), ("stage", "before", "after", "change"), detail=True),
    ]
    headline, tone = _headline(history)
    cases = [case for each in history.comparisons for case in _cases(history, each)]
    subject = f"{before.folder} to {after.folder}"
    commit = words.short_commit(after.source)
    return Page(headline, tone, sections, subject, cases, records=_records(history), commit=commit)


def _headline(history: History) -> tuple[str, Tone]:
    regressions = [it for it in history.comparisons if it.regressed]
    # Another version of the suite or of the weights changes bits_digest by itself.
    if any(it.parity_regressed or not it.versions for it in regressions):
        return "REGRESSION", "bad"
    if regressions or history.breaks:
        return "NOT COMPARABLE", "unknown"
    if history.runs[-1].verdict == "INCONCLUSIVE":
        return "INCONCLUSIVE", "unknown"
    certified = history.runs[-1].verdict == "CERTIFIED"
    quiet = certified and all(it.bits == "same" for it in history.comparisons)
    return "NO REGRESSION", "good" if quiet else "warning"


def _summary(history: History, pairing: Pairing) -> Iterator[Row]:
    before, after = history.runs[pairing.before], history.runs[pairing.after]
    yield "parity", _parity(history, pairing)
    yield "bits", _bits(pairing)
    versions = dict.fromkeys(text for it in history.comparisons for text in it.versions)
    yield from (("version", text) for text in versions)
    if pairing.dropped and after.verdict != "INCONCLUSIVE":
        yield "no longer run", words.listing(pairing.dropped)
    yield from place_rows(after.divergence)
    if pairing.bits == "moved" or pairing.parity_regressed:
        if pairing.files:
            yield "changed", some(pairing.files, MAX_CAUSES)
        yield from (("why", cause) for cause in _causes(pairing.changes))
    if pairing.tokens and pairing.tokens.first:
        yield from _first_moved(pairing.tokens.first)
    yield from (("reason", reason) for reason in other_reasons(after.reasons, after.tokens))
    for label, run in ("before", before), ("after", after):
        yield label, f"{run.folder}, at {words.commit(run.source, SHORT)}"
    signers = {run.key_id + " (retired)" * run.key_retired for run in history.runs}
    trust = "self-signed" if history.self_signed else "trusted"
    yield "signatures", f"{trust}: {words.listing(sorted(signers))}"


def _parity(history: History, pairing: Pairing) -> str:
    before, after = history.runs[pairing.before], history.runs[pairing.after]
    text = f"{PARITY[pairing.parity]} ({before.verdict}, then {after.verdict})"
    if pairing.parity == "not_comparable" and pairing.tokens:  # Otherwise the bits say why.
        text += f": {'; '.join(pairing.not_comparable[:MAX_CAUSES])}"
    return text


def _bits(pairing: Pairing) -> str:
    required = "; the same bits were required" * pairing.bits_regressed
    if pairing.tokens is None:
        return f"not comparable: {'; '.join(pairing.not_comparable)}{required}"
    if pairing.bits == "moved":
        return _movement(pairing.tokens) + required
    return f"{BITS[pairing.bits]}, over {pairing.tokens.shared:,} tokens{required}"


def _movement(tokens: Moved) -> str:
    sides = f"generation {tokens.generation:,}, training {tokens.training:,}"
    text = f"moved in {tokens.moved:,} of {tokens.shared:,} tokens ({sides})"
    if tokens.max_ulp:
        text += f", by up to {tokens.max_ulp:,} ULP"
    if tokens.resampled:
        text += f"; {tokens.resampled:,} sequences drew other tokens, and are compared up to there"
    return text


def _first_moved(token: MovedToken) -> Iterator[Row]:
    def state(it: TokenState) -> str:
        generation = words.number(it.generation_logprob, words.FLOAT32_DIGITS)
        training = words.number(it.training_logprob, words.FLOAT32_DIGITS)
        return f"token {it.token_id}: generation {generation}, training {training}"

    scenario = words.scenario_name(token.scenario, token.step)
    yield "first moved", f"{scenario}, sequence {token.sequence}, position {token.position}"
    yield "it was", state(token.before)
    elsewhere = ", with another logits row or processed logprob" * (token.before == token.after)
    yield "it is", state(token.after) + elsewhere


def _causes(changes: Sequence[Change]) -> Iterator[str]:
    causes = [change for change in changes if change.can_move_bits or change.is_input]
    # A replaced kernel has a digest under its operator too, which says less than its file's.
    if any(".replaced/" in change.key for change in causes):
        causes = [it for it in causes if it.group != "kernels" or "/" in it.key]
    for change in causes[:MAX_CAUSES]:
        group, key, before, after = _change(change)
        yield f"{group}: {key} changed from {before} to {after}"
    if len(causes) > MAX_CAUSES:
        yield f"and {len(causes) - MAX_CAUSES:,} more changes"
    if not causes:
        yield "no recorded change explains it: look for uncommitted code, or a nondeterministic run"


def _change(change: Change) -> Row:
    def spell(value: object) -> str:
        text = "none" if value is None else words.value(value)
        return re.sub(r"\b[0-9a-f]{40,64}\b", lambda digest: digest[0][:SHORT], text)

    return change.group, change.key, spell(change.before), spell(change.after)


def _results(before: Entry, after: Entry) -> Iterator[Row]:
    yield "verdict", before.verdict, after.verdict
    yield "bits_digest", before.bits_digest[:SHORT], after.bits_digest[:SHORT]
    mismatched = before.tokens.mismatched, after.tokens.mismatched
    for (name, old), (_, new) in zip(before.tokens, after.tokens, strict=True):
        repeats = name.endswith("_mismatched") and (old, new) == mismatched
        if name == "mismatched" or ((old or new) and not repeats):
            yield name.replace("_", " "), f"{old:,}", f"{new:,}"
    for name in "gen_kl_error", "max_ulp":
        yield name, _metric(before, name), _metric(after, name)


def _metric(run: Entry, name: str) -> str:
    return words.number(getattr(run.metrics, name)) if run.tokens.compared else "none"


def _speed(pairing: Pairing) -> Iterator[Row]:
    for it in pairing.speed:
        change = f"{it.after / it.before - 1:+.0%}" if it.before > 0 else ""
        yield it.stage, f"{it.before:.2f} s", f"{it.after:.2f} s", change


def _taxes(pairing: Pairing) -> Iterator[Row]:
    def spell(tax: Spread | None) -> str:
        return "none" if tax is None else f"{tax.median:.3f} ({tax.low:.3f} to {tax.high:.3f})"

    for it in pairing.tax:
        old, new, change = it.before, it.after, ""
        if old and new and old.median > 0:
            overlap = old.low <= new.high and new.low <= old.high
            change = f"{new.median / old.median - 1:+.1%}" + ", within the spread" * overlap
        yield it.name, spell(old), spell(new), change


def _timeline(history: History) -> Section:
    def row(index: int, run: Entry, pairing: Pairing | None) -> Row:
        commit = words.short_commit(run.source) or "unknown"
        parity, bits, changed = "", "", ""
        if pairing is not None:
            parity = PARITY[pairing.parity] + " (regression)" * pairing.parity_regressed
            bits = BITS[pairing.bits] + " (regression)" * pairing.bits_regressed
            bits += f", against run {pairing.before + 1}" * (pairing.before != index - 1)
            changed = ", ".join(dict.fromkeys(change.group for change in pairing.changes))
        seconds = "" if run.seconds is None else f"{run.seconds:.1f} s"
        kl = _metric(run, "gen_kl_error")
        tax = [words.tax(run.highest_tax)] * taxed
        return str(index + 1), commit, run.verdict, parity, bits, kl, seconds, *tax, changed

    taxed = any(run.highest_tax is not None for run in history.runs)
    runs = zip(history.runs, [None, *history.comparisons], strict=True)
    rows = [row(index, *run) for index, run in enumerate(runs)] if len(history.runs) > 2 else []
    columns = "run", "commit", "verdict", "parity", "bits", "gen_kl_error", "time"
    return section("History", rows, (*columns, *["highest tax"] * taxed, "changed"))


def _cases(history: History, pairing: Pairing) -> Iterator[Case]:
    name, parity = history.runs[pairing.after].folder, _parity(history, pairing)
    if pairing.parity_regressed:
        yield Case(f"parity: {name}", "failure", parity)
    else:
        undecided = pairing is history.comparisons[-1] and pairing.parity == "unknown"
        undecided |= any(it is pairing for it in history.breaks)
        yield Case(f"parity: {name}", "error" if undecided else "passed", parity)
    causes = _causes(pairing.changes) if pairing.bits == "moved" else ()
    versions = pairing.versions if pairing.tokens else ()
    bits = "; ".join([_bits(pairing), *causes, *versions])
    if pairing.bits_regressed:
        yield Case(f"bits: {name}", "failure", bits)
    else:
        yield Case(f"bits: {name}", "skipped" if pairing.tokens is None else "passed", bits)


def _records(history: History) -> Iterator[Sequence[object]]:
    for run, pairing in zip(history.runs, [None, *history.comparisons], strict=True):
        record = {
            "folder": run.folder,
            "created": run.created,
            "commit": run.source and run.source.commit,
            "dirty": run.source and run.source.dirty,
            "verdict": run.verdict,
            "parity": pairing and pairing.parity,
            "bits": pairing and pairing.bits,
            "regression": pairing and pairing.regressed,
            "bits_digest": run.bits_digest,
            "seconds": run.seconds,
            "highest_tax": run.highest_tax,
        } | dict([*run.tokens, *run.metrics])
        if pairing is None:
            yield list(record)
        yield list(record.values())
