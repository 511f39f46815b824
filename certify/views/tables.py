"""Tables for CSV: a page's records, and a run's compared tokens."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

import numpy as np
import pandas as pd

from certify.comparison.bits import Comparison
from certify.comparison.metrics import ulp_distance
from certify.core.wording import printable
from certify.report.evidence import Evidence
from certify.report.schema import Report

CHUNK = 2**16


def write_csv(chunks: Iterable[pd.DataFrame], file: TextIO) -> None:
    for index, table in enumerate(chunks):
        file.write(table.to_csv(header=not index, index=False, na_rep="nan", lineterminator="\n"))


def record_table(records: Iterable[Sequence[object]]) -> pd.DataFrame:
    """From a header and rows. Cells keep their types, so a count beside a gap stays whole."""
    header, *rows = ([_inert(cell) for cell in record] for record in records)
    return pd.DataFrame(rows, columns=pd.Index(header), dtype=object)


def token_table(report: Report, evidence: Evidence) -> Iterator[pd.DataFrame]:
    """A row for each compared token, in chunks. Logprobs read back to the same bits."""
    flags = Comparison(evidence).flags
    names = np.array([_inert(scenario.name) for scenario in report.scenarios], object)
    compared = np.flatnonzero(evidence.mask)
    for start in range(0, max(len(compared), 1), CHUNK):
        index = compared[start : start + CHUNK]
        sequence = np.searchsorted(evidence.offsets, index, "right") - 1
        generation = evidence.generation_logprobs[index]
        training = evidence.training_logprobs[index]
        finite = np.isfinite(generation) & np.isfinite(training)
        columns = {
            "scenario": names[evidence.scenario[sequence]],
            "step": evidence.step[sequence],
            "request": evidence.request[sequence],
            "sequence": sequence,
            "position": index - evidence.offsets[sequence],
            "token_id": evidence.token_ids[index],
            "generation_logprob": generation.astype(object),
            "training_logprob": training.astype(object),
            "ulps": np.where(finite, ulp_distance(generation, training), np.array("", object)),
        } | {name: flag[index].astype(int) for name, flag in flags.items()}
        yield pd.DataFrame(columns)


def _inert(cell: object) -> object:
    """A cell in which a spreadsheet finds no formula, even if it splits cells at semicolons."""
    if isinstance(cell, str):
        return re.sub(r"(^|;)(?=[\s\"]*[=+@-])", r"\1'", printable(cell))
    return "" if cell is None else cell
