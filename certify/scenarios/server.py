"""The suites for a running server, which batches as it likes: a client only sends requests."""

from collections.abc import Sequence
from dataclasses import replace

from certify.protocol import Activity, Remote, Request, Sampling, Schedule
from certify.scenarios.lengths import LONG
from certify.scenarios.neighbours import LENGTHS
from certify.scenarios.planner import Planner
from certify.scenarios.quick import quick
from certify.scenarios.sampling import SETTINGS
from certify.scenarios.scenario import Expectation, Plan, Scenario, Workload
from certify.scenarios.tokens import MOST_IDS

NEW_TOKENS = 16


def _batched(activity: Activity) -> bool:
    """With room to spare, since metrics lag a step or two behind the answers."""
    return activity.events["new_tokens"] >= 1.5 * activity.events["steps"] > 0


BATCHED = Expectation(
    "generation", "the server's metrics show no steps that requests shared", _batched
)


def server_plan(workload: Workload, suite: str) -> Plan:
    remote = workload.capabilities["generation"].remote
    assert remote is not None
    base = quick(workload)
    plan = Plan(not_covered=base.not_covered, sweeps_kernels=suite != "quick")
    client = _Client(Planner(workload, base), plan, remote)
    *own, repeat = (client.without_launches(it) for it in base.scenarios)
    plan.scenarios += own
    client.concurrency(12)
    client.arrivals()
    client.shared_prefix(300)
    client.prompt_logprobs((5, 130, 33))
    if suite != "quick":
        for count in 2, 5, 64, 256:
            client.concurrency(count)
        client.shared_prefix(2100)
        client.prompt_logprobs((1100, 2100))
        client.sampling()
        client.special_tokens()
        client.long("long-context", LONG + 2 * NEW_TOKENS)
        plan.not_covered |= dict.fromkeys(("fresh-process", "refit"), "a server runs as it is")
    if suite == "full":
        client.long("whole-context", client.planner.context)
    plan.scenarios.append(repeat)
    return plan


class _Client:
    def __init__(self, planner: Planner, plan: Plan, remote: Remote) -> None:
        self.planner, self.plan, self.remote = planner, plan, remote

    def without_launches(self, scenario: Scenario) -> Scenario:
        """No forward pass of the server's is seen, and its logprobs are of one kind."""
        asked, remote = scenario.sampling, self.remote
        kept = ["temperature"] * remote.temperature + ["top_k", "top_p"] * remote.truncation
        returned = Sampling(**asked.model_dump(include={"seed", *kept}))
        proofs = [it for it in scenario.expectations if it.role == "training"]
        return replace(scenario, expectations=proofs, returned=returned)

    def concurrency(self, count: int) -> None:
        """Requests leave a few at a time, so the batch passes through many sizes."""
        news = (2 * NEW_TOKENS + 32 * index // max(count, 32) for index in range(count))
        requests = [self.planner.request(2 + 5 * at % 11, new) for at, new in enumerate(news)]
        # Two requests may miss each other on a fast server.
        self._add(f"concurrency-{count}", requests, Schedule(count), batched=count > 8)

    def arrivals(self) -> None:
        """Each request that ends lets a new prompt in, while the others decode."""
        room = self.planner.context - NEW_TOKENS - 3 * len(LENGTHS)
        prompts = (max(1, min(length, room)) for length in LENGTHS)
        requests = [self.planner.request(it, NEW_TOKENS + 3 * at) for at, it in enumerate(prompts)]
        self._add("arrivals", requests, Schedule(3))

    def shared_prefix(self, length: int) -> None:
        """One request leaves the prefix in the cache, and then a group such as GRPO's shares it."""
        planner = self.planner
        prefix = planner.monotone(max(1, min(length, planner.context - 34 - NEW_TOKENS)))
        group = [planner.request(prefix + planner.noise(it), 8) for it in (0, 0, 1, 13, 34)]
        self._add(f"cold-prefix-{length}", group[:1], Schedule(1))
        self._add(f"shared-prefix-{length}", group, Schedule(len(group), warm=True))

    def prompt_logprobs(self, lengths: Sequence[int]) -> None:
        texts = (self.planner.noise(min(it, self.planner.context - 1)) for it in lengths)
        self._score("prompt-logprobs" if max(lengths) < 1024 else "long-prompt-logprobs", [*texts])

    def special_tokens(self) -> None:
        noise, ids = self.planner.noise, self.planner.workload.special[:MOST_IDS]
        self._score("special-tokens", [(*noise(3), id, *noise(2), id) for id in ids])

    def sampling(self) -> None:
        for name, settings in SETTINGS.items():
            requests = [self.planner.request(3 + index, 8) for index in range(12)]
            chosen = Sampling(seed=self.planner.workload.sampling.seed, **settings)
            self._add(name, requests, Schedule(12), chosen)

    def long(self, name: str, length: int) -> None:
        prompt = self.planner.monotone(max(1, min(length, self.planner.context) - 2 * NEW_TOKENS))
        if length > self.planner.context:
            self.plan.not_covered[f"positions beyond {self.planner.context:,}"] = "the context ends"
        self._add(name, [self.planner.request(prompt, 2 * NEW_TOKENS)], Schedule(1))

    def _score(self, name: str, texts: Sequence[tuple[int, ...]]) -> None:
        requests = [replace(self.planner.request(1, len(it)), forced=it) for it in texts]
        schedule = Schedule(len(requests), prompt_logprobs=True)
        self._add(name, requests, schedule, Sampling(seed=self.planner.workload.sampling.seed))

    def _add(
        self,
        name: str,
        requests: Sequence[Request],
        schedule: Schedule,
        sampling: Sampling | None = None,
        batched: bool = False,
    ) -> None:
        planner = self.planner
        if planner.fits(name, max(request.positions.stop for request in requests)):
            scoring = Schedule(4 if planner.has("training", "batching") else 1)
            sampling = sampling or planner.workload.sampling
            scenario = self.without_launches(Scenario(name, requests, sampling, schedule, scoring))
            proofs = [BATCHED] * (batched and self.remote.metrics)
            self.plan.scenarios.append(replace(scenario, expectations=proofs))
