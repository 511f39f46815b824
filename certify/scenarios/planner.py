"""Build a plan: hand out requests, and keep the scenarios that the engines and the model allow."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from certify.core.schema import Role
from certify.protocol import Feature, Request, Schedule
from certify.scenarios import expectations as expect
from certify.scenarios.accuracy import noise_tokens
from certify.scenarios.scenario import Expectation, Plan, Scenario, Workload

Demand = tuple[Role, Feature, Expectation | None]  # A feature, and the proof that it was used.

ALONE = Schedule(1)
UNLIMITED = 2**31
WORDS: dict[Feature, str] = {
    "batching": "batching",
    "gradients": "gradients",
    "left_padding": "left padding",
    "packing": "packing",
    "arrivals": "admission beside running requests",
    "chunked_prefill": "chunked prefill",
    "prefix_cache": "prefix cache",
    "preemption": "preemption",
    "graphs": "CUDA graphs",
    "tied_routers": "way to tie its routers",
    "stopping": "stop at end-of-sequence",
    "prompt_logprobs": "prompt logprobs that certify reads",
}


class Planner:
    def __init__(self, workload: Workload, plan: Plan) -> None:
        self.workload, self.plan = workload, plan
        engine = workload.capabilities["generation"]
        self.block = engine.cache_block
        self.most_rows = engine.most_rows or UNLIMITED
        requests = (engine.most_requests or UNLIMITED) if self.has("generation", "batching") else 1
        self.most_requests = min(requests, self.most_rows)
        lengths = [workload.context, *(it.most_tokens for it in workload.capabilities.values())]
        if not self.has("generation", "chunked_prefill"):
            lengths.append(engine.most_rows)
        self.context = min(filter(None, lengths))
        taken = (request.id for scenario in plan.scenarios for request in scenario.requests)
        self._ids = itertools.count(max(taken, default=-1) + 1)
        self._texts = itertools.count()

    @property
    def limits(self) -> str:
        """The reason for whatever the limits rule out."""
        limits = {
            "requests in a pass": self.most_requests,
            "rows in a pass": self.most_rows,
            "tokens in a sequence": self.context,
        }
        words = (f"{most:,} {what}" for what, most in limits.items() if most < UNLIMITED)
        return f"the settings allow {', '.join(words)}"

    def has(self, role: Role, feature: Feature) -> bool:
        return feature in self.workload.capabilities[role].features

    def noise(self, length: int) -> tuple[int, ...]:
        """Tokens that no other call returns, so that no cache has seen them."""
        label = f"{self.workload.sampling.seed}/{next(self._texts)}"
        return noise_tokens(label, length, self.workload.vocabulary)

    def monotone(self, length: int) -> tuple[int, ...]:
        """Noise of four different tokens, for a long prompt.

        Over many unlike keys, attention averages out to so little that the residual sum rounds its
        last bits away. Over these it stays large, and a fault shows some four times as often.
        """
        tokens = self.noise(4)
        return tuple(tokens[index % 4] for index in self.noise(length))

    def request(self, prompt: int | tuple[int, ...], new_tokens: int) -> Request:
        """A request with an id of its own. A number stands for that many tokens of noise."""
        tokens = self.noise(prompt) if isinstance(prompt, int) else prompt
        return Request(next(self._ids), tokens, new_tokens)

    def add(
        self,
        name: str,
        requests: Sequence[Request],
        generation: Schedule = ALONE,
        scoring: Schedule = ALONE,
        expectations: Sequence[Expectation] = (),
        to: list[Scenario] | None = None,
        together: bool = False,
        **fields: Any,
    ) -> None:
        """Add a scenario, expecting to see whatever its schedules ask for, or say why not.

        `to` is a list that takes it in place of the plan's own. With `together`, it is of use
        only if all its requests start in one pass. `fields` are the scenario's.
        """
        scenario = Scenario(name, requests, self.workload.sampling, generation, scoring)
        scenario = replace(scenario, **fields)
        demands = list(_demands(scenario))
        for role, feature, _ in demands:
            if not self.has(role, feature):
                self.skip(name, f"the {role} engine, as configured, has no {WORDS[feature]}")
                return
        if not self.fits(name, max(request.positions.stop for request in requests)):
            return
        rows = sum(len(request.prompt) for request in requests)
        if together and (len(requests) > self.most_requests or rows > self.most_rows):
            self.skip(name, self.limits)
            return
        proofs = [proof for _, _, proof in demands if proof]
        schedules: dict[Role, Schedule] = {"generation": generation, "training": scoring}
        proofs += [expect.alone(role) for role, it in schedules.items() if it.batch_size == 1]
        scenarios = self.plan.scenarios if to is None else to
        scenarios.append(replace(scenario, expectations=[*proofs, *expectations]))

    def fits(self, name: str, length: int) -> bool:
        """Whether the context holds a sequence. If not, `name` is listed as not covered."""
        if length > self.context:
            self.skip(name, f"it needs {length:,} tokens, and the context is {self.context:,}")
        return length <= self.context

    def skip(self, name: str, reason: str) -> None:
        self.plan.not_covered[name] = reason


def _demands(scenario: Scenario) -> Iterator[Demand]:
    generation, scoring = scenario.generation, scenario.scoring

    def event(role: Role, feature: Feature, name: str, complaint: str) -> Demand:
        return role, feature, expect.counted(role, name, complaint)

    if any(request.stops for request in scenario.requests):
        yield "generation", "stopping", None
    if generation.prompt_logprobs:
        yield "generation", "prompt_logprobs", None
    elif generation.batch_size > 1:
        yield "generation", "batching", expect.DECODED_TOGETHER
    if any(request.arrival for request in scenario.requests):
        yield "generation", "arrivals", expect.PREFILLED_BESIDE_DECODES
    if generation.token_budget:
        yield event("generation", "chunked_prefill", "prefill_chunks", "no prefill was chunked")
    if generation.cache_tokens:
        yield event("generation", "preemption", "preemptions", "no request was preempted")
    if generation.warm:
        yield "generation", "prefix_cache", None
    if not generation.graphs:
        yield "generation", "graphs", expect.EAGER
    if scoring.batch_size > 1:
        yield "training", "batching", expect.SCORED_TOGETHER
    if scoring.gradients:
        yield "training", "gradients", expect.WITH_GRADIENTS
    if scoring.padding == "left":
        yield event("training", "left_padding", "left_padded_sequences", "nothing was left-padded")
    if scoring.padding == "packed":
        yield event("training", "packing", "packed_sequences", "nothing was packed")
    if scenario.tied_routers:
        yield "generation", "tied_routers", None
        yield "training", "tied_routers", None
