"""The reference worker's part of a run: tokenising, and the results for the accuracy check."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from certify.comparison.accuracy import assess, assess_operators
from certify.core.schema import Config, Dtype, Role
from certify.protocol import Capabilities, Completion, Harness, Prompt, ReferenceWorker, Shown
from certify.report.schema import Accuracy, OperatorAccuracy
from certify.running.ranks import Ranks
from certify.running.support import check_prompt
from certify.scenarios.accuracy import PASSAGE, accuracy_job, operator_job
from certify.scenarios.scenario import Workload


def tokenise(
    reference: Ranks[ReferenceWorker],
    config: Config,
    prompts: Sequence[Prompt],
    capabilities: dict[Role, Capabilities],
) -> Workload:
    vocabulary, context, experts = reference.ask(ReferenceWorker.limits)
    encoded = [tuple(tokens) for tokens in reference.ask(ReferenceWorker.encode_prompts, prompts)]
    for number, tokens in enumerate(encoded, 1):
        check_prompt(config, number, tokens, vocabulary, context)
    workload = Workload(encoded, config.sampling, vocabulary, context, capabilities, experts)
    # Engines like to pad with the first ids and the last.
    special = [
        *dict.fromkeys([*reference.ask(ReferenceWorker.special_tokens), vocabulary - 1, 0, 1, 2])
    ]
    return replace(workload, special=special, own_prompts=config.prompts is not None)


class Baseline:
    """Stock Transformers' results for a job, in float32 and at the run's precision."""

    def __init__(
        self, reference: Ranks[ReferenceWorker], config: Config, workload: Workload
    ) -> None:
        """Set the reference to work, without waiting for it."""
        self.reference, self.config, self.dtype = reference, config, config.precision.dtype
        synthetic, thorough = config.model.weights == "synthetic", config.suite != "quick"
        passage = None if synthetic else reference.ask(ReferenceWorker.encode_text, PASSAGE)
        self.job = job = accuracy_job(workload, passage, thorough)
        self.operator_job = operator_job(workload, job, thorough)
        self.shown: list[Shown] = []
        self.results: dict[str, list[Completion]] = {}
        dtypes: list[Dtype] = ["fp32", self.dtype]
        self.pending = {
            it: reference.start(ReferenceWorker.score, job, it) for it in dict.fromkeys(dtypes)
        }

    def collect(self) -> None:
        self.results = {dtype: wait()[0] for dtype, wait in self.pending.items()}
        self.reference.call(ReferenceWorker.release)

    def measure(self, scorer: Ranks[Harness]) -> list[Accuracy]:
        scored = scorer.run(Harness.score, self.job).completions
        self.shown = [it for it in scorer.call(Harness.show, self.operator_job) if it]

        def columns(name: str) -> list[NDArray[np.float32]]:
            runs = scored, self.results[self.dtype], self.results["fp32"]
            return [np.concatenate([getattr(part, name) for part in run]) for run in runs]

        checks = [assess("raw", *columns("logprobs"))]
        if self.job.sampling.processes:
            checks.append(assess("processed", *columns("processed")))
        return checks

    def measure_operators(self) -> list[OperatorAccuracy]:
        """After `measure`. The reference needs the device again, and the trainer no longer."""
        errors = self.reference.ask(ReferenceWorker.check_operators, self.operator_job, self.shown)
        return assess_operators(errors, self.config)
