"""Planted faults. Each enters as a user's code would: under `kernels:`, or as an `engine:`."""

from dataclasses import dataclass

GENERATION, TRAINING, BOTH = ("generation",), ("training",), ("generation", "training")
ACCURACY = "the accuracy check"
REFIT = "the refit"
SWEEP = "the sweep of replaced kernels"


@dataclass(frozen=True)
class Fault:
    name: str
    kind: str
    overrides: tuple[str, ...]
    scenario: str  # The one that exposes it, or ACCURACY, or SWEEP.
    # What `explain` should name. With no operator the sides agree, and there is nothing to trace.
    layer: int | None = None
    operator: str | None = None
    tensor: str | None = None
    after: tuple[str, ...] = ()  # Scenarios that must run before it.
    model: str = "tiny-dense"
    suite: str = "standard"
    verdict: str = "FAILED"
    inline: bool = True  # Otherwise it needs real processes.


def kernel(sides, operator, function, module="kernels"):
    return tuple(f"{side}.kernels.{operator}=tests.faults.{module}:{function}" for side in sides)


def arithmetic(sides, operator, function):
    return kernel(sides, operator, function, "arithmetic")


def block(sides, operator, function):
    return kernel(sides, operator, function, "blocks")


def engine(sides, name):
    return tuple(f"{side}.engine=tests.faults.engines:{name}" for side in sides)


MOE = {"model": "tiny-moe"}
COLOCATED = ("placement=colocated",)
FOUR_RANKS = ("generation.engine=megatron", "generation.layout.dp=4")

# fmt: off
FAULTS = [
    Fault("norm-from-256-rows", "row count", kernel(GENERATION, "rms_norm", "norm_from_256_rows"),
          "shared-prefix", 0, "rms_norm"),
    Fault("linear-up-to-2-rows", "row count", kernel(BOTH, "linear", "linear_up_to_2_rows"),
          "alone", 0, "linear"),
    Fault("linear-up-to-4-rows", "row count", kernel(TRAINING, "linear", "linear_up_to_4_rows"),
          "short-sequences", 0, "linear"),
    Fault("norm-from-5-to-7-rows", "row count",
          kernel(GENERATION, "rms_norm", "norm_from_5_to_7_rows"),
          "small-row-counts", 0, "rms_norm"),
    Fault("norm-at-6-rows", "row count", kernel(GENERATION, "rms_norm", "norm_at_6_rows"), SWEEP),
    Fault("linear-at-23-rows", "row count", kernel(GENERATION, "linear", "linear_at_23_rows"),
          "small-row-counts", 0, "linear"),
    Fault("linear-at-173-rows", "row count", kernel(BOTH, "linear", "linear_at_173_rows"),
          "row-counts", 0, "linear"),
    Fault("linear-at-2048-rows", "row count", kernel(TRAINING, "linear", "linear_at_2048_rows"),
          "powers-of-two", 0, "linear"),
    Fault("last-tile", "row count", kernel(GENERATION, "linear", "linear_in_the_last_tile"),
          "shared-prefix", 0, "linear"),
    Fault("large-with-gradients", "row count",
          kernel(TRAINING, "linear", "linear_large_with_gradients"),
          "large-row-counts", 0, "linear"),
    Fault("linear-from-2700-to-3000-rows", "row count",
          kernel(TRAINING, "linear", "linear_from_2700_to_3000_rows"),
          "large-row-counts", 0, "linear"),
    Fault("head-beyond-3000-rows", "row count", kernel(TRAINING, "linear", "head_beyond_3000_rows"),
          "many-responses", None, "linear"),
    Fault("experts-with-few-rows", "row count",
          kernel(BOTH, "grouped_linear", "experts_with_few_rows"),
          "alone", 0, "grouped_linear", **MOE),

    Fault("cascade-attention", "neighbours", kernel(GENERATION, "attention", "cascade_attention"),
          "shared-prefix", 0, "attention"),
    Fault("decode-beside-a-prefill", "neighbours",
          kernel(GENERATION, "attention", "attention_beside_a_prefill"),
          "arrivals", 0, "attention"),

    Fault("scale-shared-with-padding", "padding",
          kernel(TRAINING, "linear", "linear_with_a_shared_scale"),
          "right-padding", 0, "linear"),

    Fault("long-and-alone", "length", kernel(BOTH, "attention", "attention_long_and_alone"),
          "long-context", 0, "attention"),
    Fault("from-1400-to-1430-keys", "length",
          kernel(GENERATION, "attention", "attention_from_1400_to_1430_keys"),
          "positions", 0, "attention"),
    Fault("at-1400-keys", "length", kernel(GENERATION, "attention", "attention_at_1400_keys"),
          SWEEP),
    Fault("beyond-6000-keys", "length",
          (*kernel(BOTH, "attention", "attention_beyond_6000_keys"), *COLOCATED),
          "whole-context", 0, "attention", suite="full"),

    Fault("window-off-by-one-in-decode", "window",
          kernel(GENERATION, "attention", "window_off_by_one_in_decode"),
          "window-of-100", 0, "attention", model="tiny-mistral"),

    Fault("sinks-rescale-in-decode", "block",
          block(GENERATION, "attention", "sinks_rescale_in_decode"),
          "generation-vs-scoring", 0, "attention", model="tiny-gpt-oss"),
    Fault("geglu-rounded-twice", "block", block(TRAINING, "geglu", "geglu_rounded_twice"),
          "generation-vs-scoring", 0, "geglu", model="tiny-gemma"),
    Fault("absorbed-with-few-rows", "block",
          kernel(BOTH, "grouped_linear", "experts_with_few_rows"), SWEEP, model="tiny-mla"),
    Fault("latent-projection-split", "block", block(TRAINING, "linear", "latent_projection_split"),
          "generation-vs-scoring", 2, "linear", model="tiny-latent-experts"),
    Fault("gate-rounded-twice", "block", block(GENERATION, "sigmoid_gate", "gate_rounded_twice"),
          "generation-vs-scoring", 1, "sigmoid_gate", model="tiny-deltanet-dense"),
    Fault("state-rounded-at-a-chunks-end", "block",
          block(GENERATION, "delta_rule", "state_rounded_at_a_chunks_end"),
          "chunk-edges", 0, "delta_rule", model="tiny-deltanet"),

    Fault("after-2048-cached-keys", "cached keys",
          kernel(GENERATION, "attention", "attention_after_2048_cached_keys"),
          "partly-warm-cache", 0, "attention", after=("cold-cache",)),
    Fault("compressed-prefix-cache", "cached keys", engine(GENERATION, "CompressesItsPrefixCache"),
          "warm-cache", None, "prefix_cache", after=("cold-cache",)),

    Fault("chunks-off-the-grid", "chunks", kernel(BOTH, "attention", "attention_off_the_grid"),
          "off-grid-chunks", 0, "attention"),
    Fault("short-chunks", "chunks", kernel(GENERATION, "attention", "attention_for_short_chunks"),
          "short-chunks", 0, "attention"),

    Fault("recomputes-otherwise", "recomputation", engine(GENERATION, "RecomputesOtherwise"),
          "preemption", 1, "swiglu"),

    Fault("order-now-and-then", "order", kernel(TRAINING, "linear", "linear_now_and_then"),
          "repeat", 0, "linear"),
    Fault("tuned-by-the-first-pass", "order", engine(GENERATION, "TunedByTheFirstPass"),
          "fresh-process", 2, "linear", after=("generation-vs-scoring", "right-padding")),

    Fault("later-ranks", "rank", FOUR_RANKS + kernel(GENERATION, "linear", "linear_on_later_ranks"),
          "generation-vs-scoring", 0, "linear", inline=False),

    Fault("swiglu-by-sigmoid", "arithmetic", arithmetic(TRAINING, "swiglu", "swiglu_by_sigmoid"),
          "shared-prefix", 0, "swiglu", **MOE),
    Fault("router-in-reverse", "arithmetic", arithmetic(TRAINING, "route", "route_in_reverse"),
          "generation-vs-scoring", 0, "route", **MOE),
    Fault("combine-in-pairs", "arithmetic", arithmetic(GENERATION, "combine", "combine_in_pairs"),
          "generation-vs-scoring", 0, "combine", **MOE),
    Fault("rounded-rope-table", "arithmetic",
          arithmetic(GENERATION, "rope", "rope_with_rounded_table"),
          "generation-vs-scoring", 0, "rope"),
    Fault("log-of-softmax", "arithmetic", arithmetic(GENERATION, "logprobs", "log_of_softmax"),
          "plain-sampling", None, "logprobs"),
    Fault("fused-for-gradients", "arithmetic", engine(TRAINING, "FusesForGradients"),
          "packing", 3, "rms_norm"),

    Fault("ties-to-the-higher-id", "ties", kernel(TRAINING, "route", "route_ties_to_the_higher_id"),
          "tied-routers", 0, "route", **MOE),

    Fault("float32-head", "precision", engine(GENERATION, "Float32Head"),
          "generation-vs-scoring", None, "linear"),
    Fault("one-weight-in-fp8", "precision", engine(TRAINING, "OneWeightInFp8"),
          "generation-vs-scoring", 2, "linear"),

    Fault("temperature-by-reciprocal", "meaning",
          kernel(TRAINING, "logprobs", "logprobs_by_the_reciprocal"),
          "temperature", None, "logprobs"),
    Fault("top-p-not-renormalised", "meaning",
          kernel(TRAINING, "logprobs", "logprobs_without_top_p"),
          "top-p", None, "logprobs"),

    Fault("leak-across-a-pack", "layout", engine(TRAINING, "LeaksAcrossAPack"),
          "packing-reversed", 2, "attention"),
    Fault("padding-counts-as-positions", "layout", engine(TRAINING, "CountsPaddingAsPositions"),
          "left-padding", 0, "rope"),

    Fault("stale-prefix-cache", "stale state", engine(GENERATION, "KeepsItsPrefixCache"),
          "same-prompts", None, "prefix_cache", after=("greedy", "fill-cache")),

    Fault("half-a-tensor", "refit", COLOCATED + engine(BOTH, "RefitsHalfATensor"),
          "same-prompts", 3, "refit", "model.layers.3.self_attn.o_proj.weight",
          after=("greedy",), suite="full"),

    Fault("refit-in-bf16", "narrowing", engine(GENERATION, "NarrowsWhatItIsSent"),
          "generation-vs-scoring", 2, "refit",
          "backbone.layers.2.mixer.gate.e_score_correction_bias", (REFIT,), model="tiny-hybrid"),
    Fault("packed-only-at-load", "life cycle", engine(GENERATION, "PacksOnlyAtLoad"),
          "same-prompts", 1, "linear", after=("greedy",)),
    Fault("rope-table-lost-asleep", "life cycle", engine(GENERATION, "LosesItsRopeTableAsleep"),
          "same-prompts", 0, "rope", after=("greedy",)),
    Fault("masked-special-id", "special id",
          kernel(TRAINING, "logprobs", "logprobs_that_mask_the_last_id"),
          "special-tokens", None, "logprobs"),
    Fault("yarn-factor-on-one-side", "gross error",
          ("training.stack=stock", *engine(TRAINING, "AppliesYarnsFactor")),
          "generation-vs-scoring", 0, "attention"),
    Fault("gate-and-up-swapped", "converter", engine(BOTH, "SwapsGateAndUp"), ACCURACY),

    Fault("large-epsilon", "wrong on both sides",
          kernel(BOTH, "rms_norm", "norm_with_a_large_epsilon"), ACCURACY),
    Fault("attention-scale", "wrong on both sides",
          kernel(BOTH, "attention", "attention_with_a_larger_scale"), ACCURACY),
    Fault("attention-scale-at-length", "wrong on both sides",
          kernel(BOTH, "attention", "attention_with_a_larger_scale_at_length"), ACCURACY),
    Fault("attention-scale-in-one-layer", "wrong on both sides",
          engine(BOTH, "ScalesItsScoresInOneLayer"), ACCURACY, layer=3),
    Fault("activation-gain", "wrong on both sides",
          kernel(BOTH, "swiglu", "swiglu_with_a_gain"), ACCURACY, **MOE),
    Fault("special-id-masked-twice", "wrong on both sides",
          kernel(BOTH, "logprobs", "logprobs_that_mask_the_last_id"), ACCURACY),
    Fault("rope-stops-at-2048", "wrong on both sides",
          kernel(BOTH, "rope", "rope_that_stops_at_2048"), ACCURACY),
    Fault("window-off-by-one", "wrong on both sides",
          kernel(BOTH, "attention", "window_off_by_one"), ACCURACY, model="tiny-mistral"),
    Fault("groups-ignored", "wrong on both sides",
          kernel(BOTH, "route", "route_without_groups"), ACCURACY, model="tiny-glm"),
    Fault("wrong-part-rotated", "wrong on both sides",
          kernel(BOTH, "rope", "rope_of_the_last_values"), ACCURACY, model="tiny-glm"),
    Fault("sinks-scaled", "wrong on both sides",
          block(BOTH, "attention", "sinks_scaled"), ACCURACY, model="tiny-gpt-oss"),
    Fault("clamp-ignored", "wrong on both sides",
          block(BOTH, "clamped_swiglu", "clamp_ignored"), ACCURACY, model="tiny-gpt-oss"),
    Fault("scale-of-the-latent", "wrong on both sides",
          block(BOTH, "attention", "scale_of_the_latent"), ACCURACY, model="tiny-mla"),
    Fault("gate-before-the-norm", "wrong on both sides",
          block(BOTH, "gated_rms_norm", "gate_before_the_norm"), ACCURACY, model="tiny-deltanet"),
    Fault("temperature-twice", "wrong on both sides",
          kernel(BOTH, "logprobs", "logprobs_with_the_temperature_twice"), ACCURACY),
    Fault("top-p-ignored", "wrong on both sides",
          kernel(BOTH, "logprobs", "logprobs_without_top_p"), "top-p", verdict="INCONCLUSIVE"),
    Fault("nan", "wrong on both sides", kernel(BOTH, "rms_norm", "norm_that_gives_nan"),
          "generation-vs-scoring"),
]
# fmt: on

# Right and invariant, so it certifies. Only `compare`, against an earlier report, shows it.
UPGRADE = Fault(
    "split-k-everywhere",
    "upgrade",
    arithmetic(BOTH, "linear", "split_k_linear"),
    "generation-vs-scoring",
    verdict="CERTIFIED",
)
