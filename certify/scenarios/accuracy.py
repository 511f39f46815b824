"""The fixed tokens of the accuracy check."""

import hashlib
import itertools
from collections.abc import Sequence

from certify.comparison.accuracy import MIN_TOKENS, STRETCH
from certify.protocol import Job, Request, Sampling, Schedule
from certify.scenarios.scenario import Workload

LONG_PROMPT = 2048
LONGEST_WINDOW = 4096  # The long prompt grows to reach the edge of one up to this.
MOST_ACTIVATIONS = 2**23  # The trainer keeps some twenty values for each.
PASSAGE = """\
The harbour at the mouth of the river freezes for about nine weeks each winter. During that time \
the ferry is hauled onto the slip, and the crew replace whatever the summer has worn out: ropes, \
fenders, the odd plank, and once a whole propeller shaft. Mail crosses by sledge instead. Nobody \
trusts the ice near the old mill, where the current keeps it thin, so the route is marked with \
spruce branches set forty paces apart.

To find the mean of a list, add its numbers and divide by how many there are. For 12, 7, 31 and \
18 the sum is 68, so the mean is 17. A computer does the same, except that it rounds after every \
addition. Adding the numbers in another order can therefore change the last digit of the answer, \
although each single step was as exact as it could be.

def running_total(values):
    total = 0
    for value in values:
        total += value
        yield total

Bread needs only flour, water, salt and time. Mix five hundred grams of flour with three hundred \
and fifty of water, leave it for an hour, and then work in the salt and a spoonful of starter. \
Fold the dough every half hour until it holds its shape. If the kitchen is cold, it may take all \
night to double; if it is warm, watch it closely, because an overproofed loaf spreads in the oven \
and tastes sour.

"Did you lock the gate?" she asked. He said that he had, then thought about it, put his boots \
back on, and went out with the lamp. The sheep had not moved. Above the ridge the clouds were \
breaking up, and by morning the troughs would have a skin of ice on them.

Le train de nuit part à vingt-deux heures et arrive le lendemain matin. Die Bibliothek bleibt am \
Sonntag geschlossen. El mercado abre temprano los sábados.

A tide table lists two high waters on most days, each about fifty minutes later than the day \
before, because the Moon has moved on in its orbit while the Earth turned. Near the new and the \
full Moon, the Sun pulls along the same line and the range is greatest. Sailors call these spring \
tides, whatever the season. Question: if high water is at 06:10 on Monday, roughly when is it on \
Thursday? Answer: three days add about 150 minutes, so it comes near 08:40.
"""


def noise_tokens(label: str, count: int, vocabulary: int) -> tuple[int, ...]:
    """Uniform token ids that depend on the label alone."""
    stream = hashlib.shake_128(label.encode()).digest(4 * count)
    words = (stream[start : start + 4] for start in range(0, len(stream), 4))
    return tuple(int.from_bytes(word, "little") % vocabulary for word in words)


def accuracy_job(workload: Workload, passage: Sequence[int] | None, thorough: bool = False) -> Job:
    """Score the tokenised passage. Synthetic weights know no language, and take noise instead.

    The larger suites also run long contexts and a temperature, so `thorough` checks those too.
    """
    tokens = itertools.cycle(
        passage or noise_tokens("accuracy", 2 * MIN_TOKENS, workload.vocabulary)
    )

    def take(count: int) -> tuple[int, ...]:
        return tuple(itertools.islice(tokens, count))

    length = min(MIN_TOKENS, workload.context - 1)
    prompts = [1] * -(-MIN_TOKENS // length)
    temperature = workload.sampling.temperature
    if thorough:
        edges = [it for it in workload.windows if it <= LONGEST_WINDOW and it < workload.context]
        prompts.append(min(max([LONG_PROMPT, *edges]), workload.context - length))
        temperature = 0.7 if temperature == 1 else temperature
    requests = [Request(id, take(size), length, take(length)) for id, size in enumerate(prompts)]
    # Truncation would give most fixed tokens a logprob of -inf.
    return Job(requests, Sampling(temperature=temperature), Schedule(1))


def operator_job(workload: Workload, whole: Job, thorough: bool) -> Job:
    """One request of the same tokens, and the special ones. A small model's can be long."""
    length = min(LONG_PROMPT + 2 * STRETCH, MOST_ACTIVATIONS // workload.activations) * thorough
    length = min(max(length, STRETCH), workload.context)
    tokens = [*itertools.islice(itertools.cycle(whole.requests[0].sequence), length)]
    for place, special in zip(range(length - 1, 0, -5), workload.special, strict=False):
        tokens[place] = special
    request = Request(0, tuple(tokens[:1]), length - 1, tuple(tokens[1:]))
    return Job([request], whole.sampling, Schedule(1))
