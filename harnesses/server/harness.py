"""The harness for `generation.url`. It sends requests as any client does, and changes nothing."""

import math
import secrets
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from certify.core.errors import Inconclusive, UsageError
from certify.protocol import (
    Activity,
    Completion,
    Harness,
    Job,
    Outcome,
    Progress,
    Remote,
    Request,
    Sampling,
    Setup,
    SideFacts,
)
from harnesses.limits import server as limits
from harnesses.server.apis import APIS, Ask, Scored
from harnesses.server.client import Client, Rejected, Unreachable
from harnesses.server.fidelity import check_fidelity

RESERVED = 8  # Servers take no prompt that comes quite up to their context length.
PATIENCE = 0.9  # Of `timeout`, so that the client gives up first, and says why.
UNSEEN = {
    "the server's weights, kernels and code": "they cannot be seen from outside, so the config's "
    "generation.stack and layout are not checked",
    "logits rows and routing": "a server returns one logprob for each token, and no more",
    "chunked prefill, preemption and CUDA graphs": "a client cannot ask for them",
}
UNLIKE_A_JOB = "each request goes on past end-of-sequence, and turns off any default penalty"


class ServerHarness(Harness):
    def __init__(self, setup: Setup, progress: Progress) -> None:
        super().__init__(setup, progress)
        limits.check_settings(setup)
        limits.check_model(setup)
        assert setup.side.url
        self.client = Client(setup.side.url, PATIENCE * setup.config.timeout)
        self.salt, self.totals = secrets.token_hex(), Counter[str]()
        try:
            self._meet()
        except Unreachable as error:
            raise UsageError(f"generation.url: {error}. Start it, or correct the URL.") from None

    def _meet(self) -> None:
        try:
            cards = [it for it in self.client.json("/v1/models")["data"] if not it.get("parent")]
            card = next((it for it in cards if it["id"] == self.setup.model.name), cards[0])
            self.api = APIS[card["owned_by"]](self.client, card["id"])
        except (Rejected, AttributeError, LookupError, TypeError, ValueError) as error:
            if type(error) is UsageError:
                raise
            raise UsageError(
                f"generation.url={self.client.url} has no /v1/models of a vLLM or SGLang server. "
                "Name the engine's own address, such as http://127.0.0.1:8000."
            ) from None
        if (engine := self.setup.side.engine) in APIS and engine != self.api.name:
            raise UsageError(
                f"generation.engine={engine}, but the server at {self.client.url} is "
                f"{self.api.name}. Correct either."
            )
        with self._reading():
            self.settings = self.api.describe() | {"model": card["id"], "root": card.get("root")}
            tempered = self._applies_temperature()
            self.remote = Remote(tempered, tempered and self.api.truncates, bool(self.api.counts()))
            longest = card.get("max_model_len") and card["max_model_len"] - RESERVED
        self.capabilities = replace(limits.CAPABILITIES, most_tokens=longest, remote=self.remote)

    def _applies_temperature(self) -> bool:
        """Neither engine says which logprobs it returns. A wrong guess would fail the run."""
        prompt = [self.setup.model.spec.vocab_size * part // 9 for part in (5, 2, 7, 3)]
        # Several tokens, so that the server's metrics have counted a decode step.
        asks = (Ask(prompt, 3, Sampling(temperature=it), secrets.token_hex()) for it in (1.0, 2.0))
        cold, hot = map(self.api.best, asks)
        return cold - hot > 0.05

    def load(self, beside: Any = None) -> None:
        pass

    def generate(self, job: Job) -> Outcome:
        """`batch_size` requests are in flight, and each that ends lets the next one in."""
        if not job.schedule.warm:  # The server's cache is not ours to empty.
            self.salt = secrets.token_hex()
        pool = ThreadPoolExecutor(job.schedule.batch_size)
        try:
            with self._reading():
                before = self.api.counts()
                futures = [pool.submit(self._ask, job, request) for request in job.requests]
                for future in as_completed(futures):
                    self.progress(len(future.result()))
                events = (self.api.counts() or Counter()) - (before or Counter())
                answers = [future.result() for future in futures]
                values = [it for answer in answers for _, it in answer if it is not None]
                check_fidelity(values, self.client.url)
                completions = list(map(_completion, answers))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        self.totals += events
        return Outcome(completions, Activity(events=events))

    def _ask(self, job: Job, request: Request) -> Scored:
        seed = (job.sampling.seed * 2**20 + request.id) % 2**31
        sampling = job.sampling.model_copy(update={"seed": seed})
        if job.schedule.prompt_logprobs:
            scored = self.api.score(Ask(request.sequence, 1, sampling, self.salt))
            scored = scored[len(request.prompt) - 1 :]
        else:
            scored = self.api.sample(Ask(request.prompt, request.new_tokens, sampling, self.salt))
        if len(scored) != request.new_tokens:
            raise Inconclusive(
                f"the server at {self.client.url} returned {len(scored):,} of the "
                f"{request.new_tokens:,} tokens that a request asked for"
            )
        vocabulary = self.setup.model.spec.vocab_size
        if strays := [token for token, _ in scored if not 0 <= token < vocabulary]:
            raise Rejected(
                f"The server at {self.client.url} returned the token id {strays[0]}, but the "
                f"model's vocabulary ends at {vocabulary - 1}."
            )
        return scored

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Rejected as error:
            raise UsageError(
                f"{error} It serves {self.client.quote(self.api.model)}, and model.name is "
                f"{self.setup.model.name}. Check that they are one model, and that the prompts "
                "fit the server's context."
            ) from None
        except UsageError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            found = self.client.quote(f"{type(error).__name__}: {error}")
            raise Inconclusive(
                f"the server at {self.client.url} did not answer as {self.api.name} does ({found})"
            ) from None

    def score(self, job: Job) -> Outcome:
        raise NotImplementedError("a server is no trainer")

    def facts(self) -> SideFacts:
        unseen, remote = dict(UNSEEN), self.remote
        steps = ["temperature"] * remote.temperature + ["top-k and top-p"] * remote.truncation
        returned = f"after {', '.join(steps)}" if steps else "raw"
        unseen["other kinds of logprob"] = f"the server's are {returned}"
        if not remote.metrics:
            unseen["proof of batching and of cache hits"] = "the server shows no metrics"
        elif not self.totals["cache_hit_tokens"]:
            unseen["cached prefixes"] = "the server's metrics show no cache hit"
        return SideFacts(
            device="server",
            device_name=self.api.name,
            versions={self.api.name: str(self.settings.get("version", "unknown"))},
            location=self.client.url,
            settings=self.settings | {"logprobs": returned},
            unlike_a_job=[UNLIKE_A_JOB],
            not_covered=unseen,
        )


def _completion(scored: Scored) -> Completion:
    """JSON has null for a logprob that is not finite."""
    tokens = np.array([token for token, _ in scored], np.int64)
    logprobs = np.array([math.nan if it is None else it for _, it in scored], np.float32)
    return Completion(tokens, logprobs, logprobs, np.zeros_like(tokens))
