"""Every config key, with its type and default."""

import math
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, TypeAdapter, field_validator

Role = Literal["generation", "training"]
Stack = Literal["invariant", "native", "stock"]
Dtype = Literal["bf16", "fp16", "fp32"]
Placement = Literal["dedicated", "colocated"]
Work = Literal["prefill", "decode", "generation", "training"]
BoundedMetric = Literal[
    "gen_kl_error",
    "policy_kl_error",
    "token_mult_prob_error",
    "js_divergence_error",
    "mean_abs_diff",
    "max_abs_diff",
]
Positive = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0, lt=2**63)]
PromptLength = Annotated[int, Field(ge=2)]
PromptLengths = Annotated[list[PromptLength], Field(min_length=1)]

ROLES: tuple[Role, Role] = ("generation", "training")


class ConfigSection(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True
    )


class ModelChoice(ConfigSection):
    name: str = Field("HuggingFaceTB/SmolLM2-135M-Instruct", min_length=1)
    # None follows the model: synthetic for a preset, otherwise the checkpoint.
    weights: Literal["checkpoint", "synthetic"] | None = None
    layers: Positive | None = None
    seed: Natural = 0  # Of synthetic weights.
    trust_remote_code: bool = False  # Run the checkpoint's own model and tokenizer code.


class Layout(ConfigSection):
    tp: Positive = 1
    pp: Positive = 1
    ep: Positive = 1
    etp: Positive = 1
    dp: Positive | None = None
    sequence_parallel: bool = False
    cp: Positive = 1

    @property
    def ranks(self) -> int:
        """Without `dp`, the fewest ranks that hold both the dense and the expert layout."""
        replica = self.tp * self.cp
        stage = replica * self.dp if self.dp else math.lcm(replica, self.ep * self.etp)
        return stage * self.pp


class Side(ConfigSection):
    engine: str = "transformers"
    stack: Stack = "invariant"
    layout: Layout = Layout()
    python: str | None = None
    kernels: dict[str, str] = {}
    options: dict[str, JsonValue] = {}
    url: str | None = None  # Of a running server, which generates in place of an engine.

    @property
    def harness(self) -> str:
        return self.engine if self.url is None else "server"

    @property
    def workers(self) -> int:
        """The processes that certify starts for this side. A server's ranks are its own."""
        return self.layout.ranks if self.url is None else 1

    @property
    def environment(self) -> dict[str, str]:
        """`options.env`: variables that are set before the engine's process starts."""
        variables = self.options.get("env")
        return {k: str(v) for k, v in variables.items()} if isinstance(variables, dict) else {}

    @property
    def engine_options(self) -> dict[str, Any]:
        return {key: value for key, value in self.options.items() if key != "env"}


class Precision(ConfigSection):
    dtype: Dtype = "bf16"
    router: Literal["fp32", "fp64"] = "fp32"
    recipe: str | None = None
    first_layers_bf16: Natural = 0
    last_layers_bf16: Natural = 0


class Sampling(ConfigSection):
    temperature: float = Field(1.0, gt=0)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: Positive | None = None
    seed: Natural = 0
    # The first token comes from the prefill: only a second one exercises decoding.
    max_new_tokens: int = Field(32, ge=2)

    @property
    def processes(self) -> bool:
        """Whether processed logprobs are anything other than the raw ones."""
        return self.temperature != 1 or self.top_p != 1 or self.top_k is not None


class Grpo(ConfigSection):
    learning_rate: float = Field(5e-6, ge=0)
    group_size: int = Field(4, ge=2)  # Samples of each prompt.
    prompts_per_step: Positive = 2
    clip: float = Field(0.2, gt=0)


class Lora(ConfigSection):
    rank: Positive = 8
    alpha: float = Field(16.0, gt=0)
    # As PEFT's `target_modules`: "all-linear", a pattern of whole paths, or the ends of paths.
    targets: Annotated[str | list[str], Field(min_length=1)] = "all-linear"


class Baseline(ConfigSection):
    """What another stack sets, on top of the side's own options."""

    kernels: dict[str, str] = {}
    options: dict[str, JsonValue] = {}


class Baselines(ConfigSection):
    generation: Baseline = Baseline()
    training: Baseline = Baseline()


class Bench(ConfigSection):
    enabled: bool = False  # Whether `run` measures too. `certify bench` always does.
    roles: list[Role] = Field(list(ROLES), min_length=1)
    against: list[Literal["stock", "native"]] = ["stock", "native"]
    rounds: int = Field(5, ge=2, le=1000)
    interleave: bool | None = None  # None does so for a small model.
    batch_sizes: list[Annotated[int, Field(ge=1, le=4096)]] = Field([8], min_length=1)
    prompt_tokens: PromptLength | PromptLengths = 32
    new_tokens: int = Field(32, ge=2)
    training_batch: int = Field(1, ge=1, le=4096)
    training_tokens: int = Field(128, ge=2)
    stock: Baselines = Baselines()
    native: Baselines = Baselines()

    @field_validator("prompt_tokens", mode="before")
    @classmethod
    def _as_written(cls, value: object) -> object:
        """An error then speaks of the form that was written, not of both."""
        form: Any = PromptLengths if isinstance(value, list) else PromptLength
        return TypeAdapter(form).validate_python(value, strict=True)

    @property
    def prompt_lengths(self) -> list[int]:
        return self.prompt_tokens if isinstance(self.prompt_tokens, list) else [self.prompt_tokens]

    @property
    def generation_tokens(self) -> int:
        return max(self.prompt_lengths) + self.new_tokens

    def cache_tokens(self, block: int) -> int:
        """Room for the largest batch, with a spare block for each request."""
        return max(self.batch_sizes) * (-(-self.generation_tokens // block) + 1) * block


class Config(ConfigSection):
    model: ModelChoice = ModelChoice()
    generation: Side = Side()
    training: Side = Side()
    placement: Placement = "dedicated"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    router_replay: bool = False
    timeout: float = Field(1800.0, gt=0)
    precision: Precision = Precision()
    sampling: Sampling = Sampling()
    prompts: str | None = None
    suite: Literal["quick", "standard", "full"] = "quick"
    steps: Natural = 0
    grpo: Grpo = Grpo()
    lora: Lora | None = None
    bench: Bench = Bench()
    accuracy: bool = True
    explain: bool = True  # Localise a failure before the report is written.
    tolerance: (
        Annotated[dict[BoundedMetric, Annotated[float, Field(ge=0)]], Field(min_length=1)] | None
    ) = None

    @property
    def row_slices(self) -> int:
        """Row-parallel linears fold this many slices of K, on both sides."""
        return math.lcm(self.generation.layout.tp, self.training.layout.tp)

    @property
    def expert_slices(self) -> int:
        """The same for the experts' second linear."""
        return math.lcm(self.generation.layout.etp, self.training.layout.etp)

    def side(self, role: Role) -> Side:
        return self.generation if role == "generation" else self.training
