"""Check one side's operators alone, with no engine and no weights. See docs/kernel-checks.md."""

import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch

from certify.protocol import Capabilities, KernelWorker, Progress, Setup, UsageError
from harnesses.blocks.base import Case
from harnesses.common import platform
from harnesses.common.replacements import load_kernels
from harnesses.kernel_checks import large, measures, rows, sequences
from harnesses.kernel_checks.cases import model_cases
from harnesses.kernels import Kernels
from harnesses.kernels.record import Draws
from harnesses.kernels.stack import RECORDS
from harnesses.limits import ENGINES
from harnesses.limits.models import check_invariant, check_layers
from harnesses.tracing.calls import Call
from harnesses.tracing.capture import probe
from harnesses.tracing.hashes import hash_result

# Floating-point operations for one sweep. Being no time limit, it covers the same on every machine.
BUDGETS = {"cpu": 2 * 10**10, "cuda": 10**14}
LARGE_BUDGETS = 25  # Of those, for one large call.


class KernelChecks:
    """It lives in a worker, like a harness."""

    def __init__(self, setup: Setup, progress: Progress) -> None:
        self.setup, self.progress = setup, progress
        self.device = platform.choose_device(setup.config.device)
        self.kernels = load_kernels(setup, self.device)
        self.dtype = platform.DTYPES[setup.config.precision.dtype]
        self.largest: Counter[str] = Counter()  # Each operator's call, in values.
        limits = ENGINES.get(setup.side.engine)
        self.engine = limits.capabilities(setup) if limits else Capabilities(stacks=())
        named = setup.side.kernels.keys()
        self.replaced = {name for name, it in RECORDS.items() if named & {name, *it.parts}}

    @cached_property
    def cases(self) -> list[Case]:
        """Outside the invariant stack, an engine calls only what the config names."""
        self.setup.model.spec.require_blocks("A check of the kernels")
        check_layers(self.setup.model)
        check_invariant(self.setup.model.spec, self.setup.model.spec.needs)
        side, cases = self.setup.side, model_cases(self.setup, self.engine.fused_linears)
        return [it for it in cases if side.stack == "invariant" or it.operator in side.kernels]

    def describe(self) -> dict[str, Any]:
        operators = [case.operator for case in self.cases]
        name = platform.device_name(self.device)
        return {"device": self.device.type, "device_name": name, "operators": operators}

    @torch.no_grad()
    def check(self, for_a_run: bool = False) -> list[dict[str, Any]]:
        """A run asks only about what its config replaces, and for no large call."""
        results = []
        for case in self.cases:
            if for_a_run and case.operator not in self.setup.side.kernels:
                continue
            result = {"operator": case.operator, "shape": case.label}
            try:
                results.append(result | self._check(case, not for_a_run))
            except (torch.OutOfMemoryError, OSError):  # The machine's fault, not the kernel's.
                raise
            except Exception as error:  # A kernel under test may raise anything.
                traceback.print_exc()
                results.append(result | {"raised": f"{type(error).__name__}: {error}"})
            self.progress(1)
        return results

    @torch.no_grad()
    def recall(self, saved: bytes) -> dict[str, Any]:
        """Probe a call that `explain` saved, with today's kernels."""
        try:
            call, notes = Call.from_bytes(saved, self.device)
        except Exception as error:  # JSON, safetensors and PyTorch each have their own.
            raise UsageError(
                f"The saved call does not load ({type(error).__name__}: {error}). Remove the "
                "folder's divergence/, and the fault is reproduced by a new run."
            ) from None
        result = call.run(self.kernels)
        findings = probe(call, self.kernels, result, notes["rows"], notes["counts"])
        return findings | {"bits": hash_result(result, len(call.first)).tolist()}

    def _check(self, case: Case, at_scale: bool) -> dict[str, Any]:
        affordable, kernels = BUDGETS[self.device.type] // case.work, self.kernels
        record = RECORDS[case.operator]
        if record.sequential:
            # It is computed several times over, and attention's rows cost more as they grow.
            cost = {n: 4 * n * (1 if record.state else n) for n in sequences.LENGTHS}
            counts = [max([min(cost), *(n for n in cost if cost[n] <= affordable)])]
        else:
            counts = rows.row_counts(affordable)
        call = self._call(case, counts[-1], self.dtype)
        whole = call.run(kernels)
        trials = list(self._trials(call, whole, counts))
        if record.widened and self.dtype != torch.float32:
            with suppress(AssertionError, RuntimeError, TypeError, ValueError):  # It may refuse.
                wide = self._call(case, counts[-1], torch.float32)
                trials += list(self._trials(wide, wide.run(kernels), counts))
        width, largest = large.row_width(call, whole), counts[-1]
        for count in self._large_counts(case, width) * at_scale:
            if not all(trial.equal for trial in trials):
                break
            if (equal := large.repeats_its_bits(call, kernels, whole, count)) is not None:
                trials.append(rows.Trial("large calls", equal, count))
                largest = max(largest, count)
            self.progress(0)
        self.largest |= Counter({case.operator: largest * width})
        checks: dict[str, set[int | None]] = {trial.check: set() for trial in trials}
        for trial in trials:
            if not trial.equal:
                checks[trial.check].add(trial.value)

        if record.sequential:
            samples = [call]
        else:  # Odd rows of a matmul cancel, so they have no relative error.
            ordinary = torch.arange(0, counts[-1], 2, device=self.device)
            samples = [call.select(ordinary[:count]) for count in (1, 256)]
        replaced = case.operator in self.replaced
        return measures.errors(samples[-1], kernels) | {
            "counts": counts,
            "checks": checks,
            "largest_call": largest * width,
            "times": [measures.times(sample, kernels) for sample in samples],
            "built_in_bits": rows.same(whole, call.run(Kernels())) if replaced else None,
        }

    def _large_counts(self, case: Case, width: int) -> list[int]:
        """For each size that no shape of this operator has reached yet."""
        if self.device.type == "cpu" and case.operator not in self.replaced:
            return []  # There, each takes many seconds.
        most = min(large.MOST_ROWS, LARGE_BUDGETS * BUDGETS[self.device.type] // case.work)
        sizes = (size for size in large.SIZES if size > self.largest[case.operator])
        return [count for size in sizes if (count := large.rows_past(size, width)) <= most]

    def _call(self, case: Case, count: int, dtype: torch.dtype) -> Call:
        sample = RECORDS[case.operator].sample
        return Call(case.operator, sample(Draws(self.device, dtype), count, *case.shape))

    def _trials(self, call: Call, whole: Any, counts: list[int]) -> Iterator[rows.Trial]:
        kernels = self.kernels
        repeats = all(rows.same(call.run(kernels), whole) for _ in range(2))
        yield rows.Trial("repeats", repeats)
        if not repeats:  # Every other check would fail too, and say nothing.
            return
        if call.operator == "attention":
            # A replacement made for an engine with no paged cache need not read one.
            paged = self.engine.paged_cache or "attention" not in self.replaced
            yield from sequences.attention_trials(call, kernels, whole, paged)
        elif call.record.sequential:
            yield from sequences.state_trials(call, kernels, whole)
        else:
            yield from rows.row_trials(call, kernels, whole, counts)


_: type[KernelWorker] = KernelChecks  # mypy holds it to what `certify` calls.
