"""Line up two runs' evidence, and find the tokens whose bits moved."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certify.comparison.bits import bits, common_prefix, finite_or_none
from certify.comparison.metrics import finite_ulps
from certify.core.schema import ROLES
from certify.report.evidence import RESULTS, Evidence
from certify.report.record import Record
from certify.signing.authenticate import SignedRun


class TokenState(Record):
    token_id: int
    generation_logprob: float | None
    training_logprob: float | None


class MovedToken(Record):
    scenario: str
    step: int
    request: int
    sequence: int  # In the later run's evidence.
    position: int
    before: TokenState
    after: TokenState


class Moved(Record):
    """Counts over the tokens that both runs computed from the same context."""

    shared: int
    moved: int  # On either side: a logprob, the logits row, or the token that was drawn.
    generation: int
    training: int
    resampled: int  # Sequences that drew another token. Nothing after it is shared.
    max_ulp: int | None  # Of raw logprobs, for the same token.
    first: MovedToken | None


class Movement:
    """`old` and `new` index the shared tokens in each run's evidence."""

    def __init__(self, before: SignedRun, after: SignedRun) -> None:
        self.before, self.after = before, after
        self.old, self.new = _shared_tokens(before, after)
        self.resampled = self._differ("token_ids")
        self.sides = {
            role: np.logical_or.reduce(
                [self.resampled, *(self._differ(f"{role}_{name}") for name in RESULTS)]
            )
            for role in ROLES
        }
        self.moved = self.sides["generation"] | self.sides["training"]

    def ulps(self) -> NDArray[np.int64]:
        """For each token that stayed, the farther move of its raw logprobs. -1 is not finite."""
        generation, training = (finite_ulps(*self._values(f"{it}_logprobs")) for it in ROLES)
        farther = np.where((generation < 0) | (training < 0), -1, np.maximum(generation, training))
        return farther[~self.resampled]

    def counts(self) -> Moved:
        ulps = self.ulps()
        return Moved(
            shared=len(self.new),
            moved=int(self.moved.sum()),
            generation=int(self.sides["generation"].sum()),
            training=int(self.sides["training"].sum()),
            resampled=int(self.resampled.sum()),
            max_ulp=int(ulps.max()) if len(ulps) and ulps.min() >= 0 else None,
            first=self._describe(int(self.moved.argmax())) if self.moved.any() else None,
        )

    def _values(self, name: str) -> tuple[NDArray[Any], NDArray[Any]]:
        old, new = getattr(self.before.evidence, name), getattr(self.after.evidence, name)
        return old[self.old], new[self.new]

    def _differ(self, name: str) -> NDArray[np.bool_]:
        old, new = self._values(name)
        return bits(old) != bits(new)

    def _describe(self, shared: int) -> MovedToken:
        evidence, index = self.after.evidence, int(self.new[shared])
        sequence = int(np.searchsorted(evidence.offsets, index, "right")) - 1
        return MovedToken(
            scenario=self.after.report.scenarios[evidence.scenario[sequence]].name,
            step=int(evidence.step[sequence]),
            request=int(evidence.request[sequence]),
            sequence=sequence,
            position=index - int(evidence.offsets[sequence]),
            before=_state(self.before.evidence, int(self.old[shared])),
            after=_state(evidence, index),
        )


def _state(evidence: Evidence, index: int) -> TokenState:
    return TokenState(
        token_id=int(evidence.token_ids[index]),
        generation_logprob=finite_or_none(evidence.generation_logprobs[index]),
        training_logprob=finite_or_none(evidence.training_logprobs[index]),
    )


def _shared_tokens(before: SignedRun, after: SignedRun) -> tuple[NDArray[Any], NDArray[Any]]:
    earlier = dict(_sequences(before))
    old, new = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for key, span in _sequences(after):
        if (other := earlier.get(key)) is None:
            continue
        prefix = common_prefix(before.evidence.token_ids[other], after.evidence.token_ids[span])
        # The first token that differs still had the same context.
        length = min(prefix + 1, span.stop - span.start, other.stop - other.start)
        compared = before.evidence.mask[other][:length] & after.evidence.mask[span][:length]
        positions = np.flatnonzero(compared)
        old.append(other.start + positions)
        new.append(span.start + positions)
    return np.concatenate(old), np.concatenate(new)


def _sequences(run: SignedRun) -> Iterator[tuple[object, slice]]:
    """Each sequence's scenario, step, request and repetition, which outlast a change of suite."""
    evidence = run.evidence
    names = [run.report.scenarios[index].name for index in evidence.scenario.tolist()]
    seen: Counter[object] = Counter()
    keys = zip(names, evidence.step.tolist(), evidence.request.tolist(), strict=True)
    for sequence, key in enumerate(keys):
        seen[key] += 1
        yield (key, seen[key]), evidence.span(sequence)
