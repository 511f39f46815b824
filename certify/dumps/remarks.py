"""Values in a dump that are not logprobs, or that leave equality unproven."""

from collections import Counter
from dataclasses import replace
from enum import Enum

import numpy as np

from certify.report.evidence import Evidence

CLAMP = -9999.0
# Beside an exact 0.0, a logprob nearer to zero than this is an ordinary mismatch.
NEARLY_CERTAIN = -1e-3


class Remark(Enum):
    """Each is worded for a count. Those in `SCOPE` narrow a pass, and `DOUBTS` prevent one."""

    UNSCORED = (
        "{:,} samples were not scored: their training logprobs are absent or all zeros. "
        "NeMo RL skips scoring with loss_fn.force_on_policy_ratio: set it to false"
    )
    UNRECORDED = "{:,} samples have no generation logprobs: they are absent or all zeros"
    ZEROED = (
        "{:,} training logprobs are exactly 0.0 where generation's are not. That is the sentinel "
        "that NeMo RL writes for -inf under top-p or top-k, so the metrics understate the gap"
    )
    CLAMPED = "{:,} tokens hold -9999 or less, a sentinel for -inf, and not a logprob"
    POSITIVE = "{:,} tokens hold a value above 0, which is a sentinel and not a logprob"
    ALL_CERTAIN = (
        "all {:,} logprobs are 0.0 on both sides, as top_k=1 makes them whatever the model "
        "computed. Record raw logprobs"
    )
    HIDDEN = "{:,} logprobs differ between the sides by less than float32 can hold"
    ALIASED = "{:,} samples have one tensor for both sides. Pass the trainer's own logprobs"
    OTHER_TOKENS = (
        "the sides saw different tokens in {:,} samples. Give the trainer the ids that generation "
        "had, and do not tokenise their text again"
    )
    ROUNDED = "{:,} tokens' logprobs are not float32 values: they are only as exact as written"
    CERTAIN = (
        "{:,} logprobs are 0.0 on both sides and count as equal: "
        "a dump cannot tell a certain token from a sentinel"
    )
    EXCLUDED = "{:,} samples that are masked out whole are not compared"
    EXCLUDED_UNEQUAL = (
        "{:,} of the samples that are left out do differ. "
        "grpo.seq_logprob_error_threshold masks samples for that very reason"
    )


SCOPE = {Remark.ROUNDED, Remark.CERTAIN, Remark.EXCLUDED, Remark.EXCLUDED_UNEQUAL}
# Trainers mask the samples that differ most, so the rest prove nothing.
DOUBTS = [it for it in Remark if it not in SCOPE or it is Remark.EXCLUDED_UNEQUAL]


def masked_out(evidence: Evidence) -> Counter[Remark]:
    """Count the samples whose mask is all zeros, and those whose recorded logprobs differ."""
    generation, training = evidence.generation_logprobs, evidence.training_logprobs
    recorded = (generation != 0) & (training != 0)
    masked = (evidence.count(evidence.mask) == 0) & (evidence.count(recorded) > 0)
    unequal = masked & (evidence.count(recorded & (generation != training)) > 0)
    return Counter(
        {Remark.EXCLUDED: int(masked.sum()), Remark.EXCLUDED_UNEQUAL: int(unequal.sum())}
    )


def screen(evidence: Evidence) -> tuple[Evidence, Counter[Remark]]:
    """Count what deserves a remark, and mask out the samples that lack a side."""
    generation, training = evidence.generation_logprobs, evidence.training_logprobs
    mask = evidence.mask
    # Where a trainer scores the prompt too, that tells certain tokens from missing ones.
    unscored = (evidence.count(mask) > 0) & (evidence.count(training != 0) == 0)
    unrecorded = (evidence.count(mask & (generation != 0)) == 0) & (
        evidence.count(mask & (training != 0)) > 0
    )
    mask = mask & ~evidence.spread(unscored | unrecorded)
    lowest = np.minimum(generation, training)
    flags = {
        Remark.UNSCORED: unscored,
        Remark.UNRECORDED: unrecorded,
        Remark.ZEROED: mask & (training == 0) & (generation < NEARLY_CERTAIN),
        Remark.CLAMPED: mask & (lowest <= CLAMP) & np.isfinite(lowest),
        Remark.POSITIVE: mask & (np.maximum(generation, training) > 0),
        Remark.CERTAIN: mask & (generation == 0) & (training == 0),
    }
    counts = Counter({remark: int(np.count_nonzero(flag)) for remark, flag in flags.items()})
    return replace(evidence, mask=mask), counts
