"""How each engine's server takes token ids, and what its metrics are called."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from certify.protocol import Sampling
from harnesses.server.client import Client

Scored = list[tuple[int, float | None]]  # Tokens, with their logprobs as JSON had them.
# A server would otherwise take these from the checkpoint's generation_config.json.
UNPENALISED = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "min_p": 0}


@dataclass(frozen=True)
class Ask:
    prompt: Sequence[int]
    new_tokens: int
    sampling: Sampling  # Its seed is this request's own.
    salt: str  # Requests share cached prefixes only if they share this.


class Api(ABC):
    name: str
    truncates: bool  # Whether logprobs that are after the temperature are after top-k and top-p.
    # For each count, a sample's name and the labels that it must have. One that it lacks matches.
    counters: dict[str, tuple[str, dict[str, tuple[str, ...]]]]

    def __init__(self, client: Client, model: str) -> None:
        self.client, self.model = client, model

    @abstractmethod
    def sample(self, ask: Ask) -> Scored: ...

    @abstractmethod
    def score(self, ask: Ask) -> Scored:
        """The prompt's own tokens, from the second on."""

    @abstractmethod
    def best(self, ask: Ask) -> float:
        """The logprob of the likeliest next token."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Its `version`, and such settings as it shows and are no secret."""

    def counts(self) -> Counter[str] | None:
        """Its totals so far, over all of its clients. None if it has no metrics."""
        page = self.client.optional("/metrics")
        families = text_string_to_metric_families(page.text if page else "")
        samples = [sample for family in families for sample in family.samples]
        found: Counter[str] = Counter()
        for count, (name, labels) in self.counters.items():
            for sample in (it for it in samples if it.name == name):
                if all(sample.labels.get(key, taken[0]) in taken for key, taken in labels.items()):
                    found[count] += int(sample.value)
        return found or None


class Vllm(Api):
    name, truncates = "vllm", True
    counters = {
        "steps": ("vllm:iteration_tokens_total_count", {}),
        "new_tokens": ("vllm:generation_tokens_total", {}),
        "cache_hit_tokens": ("vllm:prefix_cache_hits_total", {}),
        "preemptions": ("vllm:num_preemptions_total", {}),
    }

    def sample(self, ask: Ask) -> Scored:
        choice = self._complete(ask, logprobs=0)
        return list(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))

    def score(self, ask: Ask) -> Scored:
        entries = self._complete(ask, prompt_logprobs=0)["prompt_logprobs"]
        pairs = zip(ask.prompt[1:], entries[1:], strict=True)
        return [(token, entry[str(token)]["logprob"]) for token, entry in pairs]

    def best(self, ask: Ask) -> float:
        return float(max(self._complete(ask, logprobs=1)["logprobs"]["top_logprobs"][0].values()))

    def describe(self) -> dict[str, Any]:
        page = self.client.optional("/version")
        return {"version": page.json()["version"]} if page else {}

    def _complete(self, ask: Ask, **wanted: int) -> Any:
        body = _sampling(ask.sampling) | {
            "model": self.model,
            "prompt": list(ask.prompt),
            "max_tokens": ask.new_tokens,
            "seed": ask.sampling.seed,
            "cache_salt": ask.salt,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        return self.client.json("/v1/completions", body | wanted)["choices"][0]


FIRST_RANK: dict[str, tuple[str, ...]] = {"tp_rank": ("0",), "pp_rank": ("0",)}


class Sglang(Api):
    name, truncates = "sglang", False
    counters = {
        "steps": (
            "sglang:cuda_graph_passes_total",
            FIRST_RANK | {"mode": ("decode_none", "decode_cuda_graph")},
        ),
        "new_tokens": ("sglang:realtime_tokens_total", FIRST_RANK | {"mode": ("decode",)}),
        "cache_hit_tokens": (
            "sglang:realtime_tokens_total",
            FIRST_RANK | {"mode": ("prefill_cache",)},
        ),
        "preemptions": ("sglang:num_retracted_requests_total", FIRST_RANK),
    }
    # Its page also has its keys and paths.
    SHOWN = "version", "attention_backend", "device", "dtype", "quantization", "tp_size", "ep_size"

    def sample(self, ask: Ask) -> Scored:
        return [(it[1], it[0]) for it in self._generate(ask)["output_token_logprobs"]]

    def score(self, ask: Ask) -> Scored:
        entries = self._generate(ask, logprob_start_len=0)["input_token_logprobs"]
        # Not its own ids, which have 0 for the vocabulary's last.
        return [(token, it[0]) for token, it in zip(ask.prompt, entries, strict=True)][1:]

    def best(self, ask: Ask) -> float:
        return float(self._generate(ask, top_logprobs_num=1)["output_top_logprobs"][0][0][0])

    def describe(self) -> dict[str, Any]:
        page = self.client.optional("/server_info")
        return {key: it for key, it in page.json().items() if key in self.SHOWN} if page else {}

    def _generate(self, ask: Ask, **wanted: int) -> Any:
        """It gets no seed, which would take it to another sampler than a job's."""
        body = {
            "input_ids": list(ask.prompt),
            "sampling_params": _sampling(ask.sampling) | {"max_new_tokens": ask.new_tokens},
            "cache_salt": ask.salt,
            "return_logprob": True,
        }
        return self.client.json("/generate", body | wanted)["meta_info"]


def _sampling(sampling: Sampling) -> dict[str, Any]:
    asked = {"temperature": sampling.temperature, "top_p": sampling.top_p}
    return UNPENALISED | asked | {"top_k": sampling.top_k or -1, "ignore_eos": True}


# By the `owned_by` of a model in /v1/models.
APIS: dict[str, type[Api]] = {api.name: api for api in (Vllm, Sglang)}
