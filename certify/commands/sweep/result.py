"""The cells of a sweep, and which of them share their bits."""

from dataclasses import dataclass, field, replace
from itertools import count, product
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from certify.commands.compare.history import compare_runs
from certify.commands.sweep.grid import Point
from certify.report.schema import Report, Verdict
from certify.signing.authenticate import SignedRun


@dataclass(frozen=True)
class Cell:
    point: Point
    exit: int = 3
    verdict: Verdict | None = None  # None if it was refused, or has not run.
    error: str | None = "the sweep ended before it"  # Why it has no signed folder.
    folder: Path | None = None
    report: Report | None = None
    reused: bool = False
    bits: str | None = None  # Cells with one letter have one `bits_digest`.


@dataclass
class Sweep:
    folder: Path
    cells: list[Cell]
    interrupted: bool = False
    alike: list[tuple[str, str]] = field(default_factory=list)  # Equal on the tokens in both.
    _groups: dict[str, SignedRun] = field(default_factory=dict)  # The first run of each letter.

    @property
    def exit_code(self) -> int:
        codes = [cell.exit for cell in self.cells]
        return 1 if 1 in codes else max(codes)

    def record(self, index: int, cell: Cell, run: SignedRun | None = None) -> None:
        whole = run if run and run.report.verdict != "INCONCLUSIVE" else None
        self.cells[index] = replace(cell, bits=self._letter(whole) if whole else None)

    def document(self) -> dict[str, Any]:
        return {
            "exit": self.exit_code,
            "folder": str(self.folder),
            "interrupted": self.interrupted,
            "cells": list(map(_describe, self.cells)),
            "same_where_shared": self.alike,
        }

    def _letter(self, run: SignedRun) -> str:
        for letter, first in self._groups.items():
            if first.report.bits_digest == run.report.bits_digest:
                return letter
        letters = ("".join(it) for n in count(1) for it in product(ascii_uppercase, repeat=n))
        new = next(it for it in letters if it not in self._groups)
        # An engine or a layout may run other scenarios, and so have another digest for equal bits.
        for letter, first in self._groups.items():
            history = compare_runs([first, run], [letter, new], same_bits=False, self_signed=True)
            if history.focus.bits == "same_where_shared":
                self.alike.append((letter, new))
        self._groups[new] = run
        return new


def _describe(cell: Cell) -> dict[str, Any]:
    found = "tokens", "bits_digest", "divergence"
    report = cell.report.model_dump(mode="json", include={*found}) if cell.report else {}
    return {
        "settings": cell.point.settings,
        "exit": cell.exit,
        "verdict": cell.verdict,
        "folder": cell.folder and str(cell.folder),
        "reasons": [cell.error] if cell.error else cell.report and cell.report.reasons,
        "reused": cell.reused,
        "bits": cell.bits,
    } | {name: report.get(name) for name in found}
