"""The `quick` suite: generation against scoring, alone against in a batch, and a repeat."""

from dataclasses import replace

from certify.protocol import Request, Schedule
from certify.scenarios import expectations as expect
from certify.scenarios.scenario import Plan, Scenario, Workload

MIN_REQUESTS = 4
GENERATION_BATCH = 16
SCORING_BATCH = 3


def quick(workload: Workload) -> Plan:
    prompts, sampling = workload.prompts, workload.sampling
    requests = [
        Request(index, prompts[index % len(prompts)], sampling.max_new_tokens)
        for index in range(max(len(prompts), MIN_REQUESTS))
    ]
    generation_batches = "batching" in workload.capabilities["generation"].features
    scoring_batches = "batching" in workload.capabilities["training"].features
    gradients = "gradients" in workload.capabilities["training"].features

    plan = Plan()
    baseline = Scenario(
        "generation-vs-scoring",
        requests,
        sampling,
        generation=Schedule(GENERATION_BATCH if generation_batches else 1),
        scoring=Schedule(SCORING_BATCH if scoring_batches else 1),
        expectations=[expect.DECODED_TOGETHER] * generation_batches
        + [expect.SCORED_TOGETHER] * scoring_batches,
    )
    plan.scenarios.append(baseline)
    if generation_batches and scoring_batches:
        alone = Scenario(
            "alone-vs-batch",
            sorted(requests, key=lambda request: len(request.prompt))[:2],
            sampling,
            generation=Schedule(1),
            scoring=Schedule(1, gradients=gradients),
            expectations=[expect.alone("generation"), expect.alone("training")]
            + [expect.WITH_GRADIENTS] * gradients,
        )
        plan.scenarios.append(alone)
    else:
        plan.not_covered["alone-vs-batch"] = "an engine cannot batch requests"
    plan.scenarios.append(replace(baseline, name="repeat", requests=requests[:GENERATION_BATCH]))
    plan.after_update = [baseline]
    return plan
