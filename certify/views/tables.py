"""CSV, and the table of a run's compared tokens."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import TextIO

import numpy as np

from certify.comparison.bits import Comparison
from certify.comparison.metrics import ulp_distance
from certify.report.evidence import Evidence
from certify.report.printable import printable
from certify.report.schema import Report

CHUNK = 2**16


def write_csv(rows: Iterable[Sequence[object]], file: TextIO) -> None:
    cells = ([_inert(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(file, lineterminator="\n").writerows(cells)


@lru_cache
def _inert(text: str) -> str:
    """Text in which a spreadsheet finds no formula, even if it splits cells at semicolons."""
    return re.sub(r"(^|;)(?=[\s\"]*[=+@-])", r"\1'", printable(text))


def token_rows(report: Report, evidence: Evidence) -> Iterator[Sequence[object]]:
    """A header, then a row for each compared token. Logprobs read back to the same bits."""
    flags = Comparison(evidence).flags
    names = np.array([scenario.name for scenario in report.scenarios], object)
    compared = np.flatnonzero(evidence.mask)
    for start in range(0, max(len(compared), 1), CHUNK):
        index = compared[start : start + CHUNK]
        sequence = np.searchsorted(evidence.offsets, index, "right") - 1
        generation, training = (
            evidence.generation_logprobs[index],
            evidence.training_logprobs[index],
        )
        finite = np.isfinite(generation) & np.isfinite(training)
        columns = {
            "scenario": names[evidence.scenario[sequence]],
            "step": evidence.step[sequence],
            "request": evidence.request[sequence],
            "sequence": sequence,
            "position": index - evidence.offsets[sequence],
            "token_id": evidence.token_ids[index],
            "generation_logprob": generation,
            "training_logprob": training,
            "ulps": np.where(finite, ulp_distance(generation, training), np.array(None)),
        } | {name: flag[index].astype(int) for name, flag in flags.items()}
        if start == 0:
            yield list(columns)
        yield from zip(*(column.tolist() for column in columns.values()), strict=True)
