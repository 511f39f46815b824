"""The stages of a run: plan, generate, score, check, and then the same after each update."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from certify.commands.bench.measure import measure
from certify.commands.kernels import sweep_replacements
from certify.commands.run.audit import audit
from certify.commands.run.findings import Findings
from certify.comparison.accuracy import OPERATOR_CHECK
from certify.core.errors import Inconclusive, UsageError
from certify.core.jsontext import json_digest
from certify.core.schema import ROLES, Role
from certify.inputs.model import tokenizer_digest, weights_digest
from certify.inputs.prompts import load_prompts
from certify.inputs.sampling import check_sampling
from certify.protocol import Harness, ReferenceWorker
from certify.report.divergence import ROUTING, Divergence
from certify.report.provenance import input_digests
from certify.report.schema import Refit
from certify.running import rollouts
from certify.running.baseline import Baseline, tokenise
from certify.running.jobs import Exchange, Generated, Generator, run_control, run_scenario
from certify.running.refit import Refitter
from certify.running.reload import Reload
from certify.running.serve import Server
from certify.running.sides import Sides
from certify.scenarios.expectations import WITH_GRADIENTS
from certify.scenarios.scenario import Plan, Scenario, Workload
from certify.scenarios.server import server_plan
from certify.scenarios.suites import SUITES
from certify.scenarios.timing import check_workload


class Stopped(Exception):
    """The verdict is in, but the workers can do no more."""


class Pipeline:
    def __init__(self, sides: Sides, findings: Findings, folder: Path) -> None:
        self.sides, self.findings, self.folder = sides, findings, folder
        self.config, self.display = sides.config, sides.display
        self.step = 0
        self.exchanges: list[Exchange] = []  # Those of the current weights.
        self.explained = not self.config.explain or self.config.tolerance is not None
        self.explained |= self.config.generation.url is not None  # A server cannot be traced.

    def run(self) -> None:
        with self.display.stage("starting the engines"):
            workload = self._start()
        suite, remote = self.config.suite, workload.capabilities["generation"].remote
        plan = server_plan(workload, suite) if remote else SUITES[suite](workload)
        if not (spec := self.sides.model.spec).has_blocks:
            why = f"certify has no description of {spec.undescribed[0]}"
            plan.not_covered.pop("tied-routers", None)  # It may have experts after all.
            plan.not_covered |= dict.fromkeys((ROUTING, OPERATOR_CHECK), why)
        self.findings.not_covered |= plan.not_covered
        steps = max(self.config.steps, plan.steps)
        reference = self.sides.reference
        # On a GPU, an engine sizes its cache by the free memory, so the reference must be done.
        overlap = self.config.accuracy and reference.ask(ReferenceWorker.on_cpu)
        baseline = Baseline(reference, self.config, workload) if self.config.accuracy else None
        if not overlap:
            self._finish_reference(baseline)
        reload = Reload(self.sides, plan.after_update) if plan.reloads and not steps else None
        generated = self._generate(plan.scenarios)
        if reload and not self.sides.together:  # This is generation's only turn.
            generated += self._generate(plan.before_update)
            reload.generation()
        self._score(generated)
        if overlap:
            self._finish_reference(baseline)
        self._check(baseline)
        try:
            if steps:
                self._train(workload, plan, steps)
            elif reload:
                self._reload(reload, plan)
            self._take_stock()
        except Stopped:
            self.findings.not_covered[OPERATOR_CHECK] = "the run ended before it"
            return
        self._without_engines(baseline, plan)

    def _without_engines(self, baseline: Baseline | None, plan: Plan) -> None:
        """These stages need the device's memory."""
        self.display.prefix = ""
        for role in ROLES:
            self.sides.stop(role)
        if baseline is not None:
            self._check_operators(baseline)
        if plan.sweeps_kernels:
            self._sweep_kernels()
        if self.config.bench.enabled:
            self._bench()

    def _start(self) -> Workload:
        config, findings, sides = self.config, self.findings, self.sides
        prompts = load_prompts(config.prompts)
        findings.digests |= input_digests(config, prompts)
        sides.start(reference=True)
        findings.substitutions += check_sampling(config, sides.model)
        if config.bench.enabled:
            check_workload(config, sides.model)
        findings.digests["weights"] = weights_digest(sides.model)
        findings.digests["tokenizer"] = tokenizer_digest(sides.model)
        for role in ROLES:
            findings.editable_installs |= sides.open[role].serve(Server.editable_installs)[0]
        reference = sides.reference
        workload = tokenise(reference, config, prompts, sides.capabilities)
        spec = sides.model.spec
        activations = len(spec.layers) * spec.hidden_size
        chunk = spec.delta.chunk if spec.delta else None
        workload = replace(workload, activations=activations, windows=spec.windows, chunk=chunk)
        if config.router_replay and not workload.experts:
            raise UsageError(
                f"router_replay=true, but {config.model.name} has no experts. Unset it."
            )
        findings.substitutions += reference.ask(ReferenceWorker.substitutions)
        findings.digests["prompts"] = json_digest(workload.prompts)
        self.generator = Generator(sides.capabilities["generation"].forcing)
        return workload

    def _finish_reference(self, baseline: Baseline | None) -> None:
        if baseline is None:
            self.sides.stop("reference")
            return
        with self.display.stage("computing the reference", 2 * baseline.job.tokens):
            baseline.collect()

    def _check_operators(self, baseline: Baseline) -> None:
        if baseline.shown:
            with self.display.stage("checking each operator", 2 * baseline.operator_job.tokens):
                self.findings.operator_accuracy = baseline.measure_operators()
        else:
            why = "the training engine cannot be traced"
            self.findings.not_covered.setdefault(OPERATOR_CHECK, why)
        self.sides.stop("reference")

    def _sweep_kernels(self) -> None:
        """Only for a run that would otherwise certify the user's own kernels."""
        config, findings = self.config, self.findings
        replaced = any(config.side(role).kernels for role in ROLES)
        if not replaced or config.tolerance or any(map(findings.differ, range(self.step + 1))):
            return
        try:
            with self.display.stage("sweeping the kernels"):
                findings.kernel_faults = sweep_replacements(config, self.sides.model, self.display)
        except UsageError as error:
            findings.not_covered["the replaced kernels by themselves"] = str(error)

    def _try(self, scenarios: Sequence[Scenario]) -> None:
        """Generate every scenario, and then score every one, so that the sides can take turns."""
        self._score(self._generate(scenarios))

    def _generate(self, scenarios: Sequence[Scenario]) -> list[Generated]:
        sides, generated = self.sides, []
        with self._turn("generation", "generating", scenarios):
            for scenario in scenarios:
                if scenario.fresh_process:
                    sides.stop("generation")
                generated.append(self.generator.generate(sides.use("generation"), scenario))
        return generated

    def _score(self, generated: Sequence[Generated]) -> None:
        sides = self.sides
        with self._turn("training", "scoring", [each.scenario for each in generated]):
            for each in generated:
                if each.scenario.fresh_process:
                    sides.stop("training")
                job = each.scoring_job(self.config.router_replay)
                scored = run_scenario(sides.use("training"), Harness.score, job, each.scenario)
                self._add(Exchange(each.scenario, each.job, each.outcome, job, scored, each.unmet))

    def _turn(
        self, role: Role, stage: str, scenarios: Sequence[Scenario]
    ) -> AbstractContextManager:
        self.sides.use(role)
        if any(scenario.fresh_process for scenario in scenarios):
            self.sides.expect_restart(role)
        tokens = sum(it.new_tokens for scenario in scenarios for it in scenario.requests)
        return self.display.stage(stage, tokens)

    def _add(self, exchange: Exchange) -> None:
        self.exchanges.append(exchange)
        self.findings.add_exchange(exchange, self.step)

    def _check(self, baseline: Baseline | None) -> None:
        scorer = self.sides.use("training")
        smallest = min(
            self.exchanges, key=lambda it: sum(len(r.sequence) for r in it.scoring_job.requests)
        )
        with self.display.stage("planting the control", smallest.scoring_job.tokens):
            self.findings.control = run_control(scorer, smallest)
        if baseline is not None:
            with self.display.stage("checking accuracy", baseline.job.tokens):
                self.findings.accuracy = baseline.measure(scorer)

    def _train(self, workload: Workload, plan: Plan, steps: int) -> None:
        refitter = Refitter(self.sides)
        self._add_refit(refitter.compare(step=0))
        while self.step < steps:
            self.display.prefix = f"step {self.step + 1} of {steps}: "
            self._try([rollouts.rollouts(workload, self.config.grpo, self.step)])
            sampled = self.exchanges[-1]
            if plan.before_update:
                self._try(plan.before_update)
            self._take_stock()  # Localising needs the weights that failed.
            self._update(sampled)
            self.step, self.exchanges = self.step + 1, []
            self.generator.sampled.clear()
            with self.display.stage("refitting"):
                self._add_refit(refitter.refit(self.step))
            self._try(plan.after_update)

    def _reload(self, reload: Reload, plan: Plan) -> None:
        if self.sides.together:  # Only now: restarting a colocated trainer restarts generation.
            self._try(plan.before_update)
        self._take_stock()  # Localising needs the weights that failed.
        if refit := reload.finish():
            self.step, self.exchanges = 1, []
            self._add_refit(refit)
            self._score(reload.generated)
        else:
            self.findings.not_covered["refit"] = str(reload.refusal)

    def _update(self, sampled: Exchange) -> None:
        """The update's own forward pass must agree with generation, as rescoring did."""
        job, old = replace(sampled.scoring_job, schedule=rollouts.UPDATE), sampled.generated
        advantages = rollouts.advantages(old.completions, self.config.grpo.group_size)
        trainer = self.sides.use("training")
        with self.display.stage("updating", job.tokens):
            trained = trainer.run(Harness.update, job, advantages, old.completions)
        scenario = replace(sampled.scenario, name="training-step", expectations=[WITH_GRADIENTS])
        self._add(replace(sampled, scenario=scenario, scoring_job=job, scored=trained))

    def _add_refit(self, refit: Refit) -> None:
        self.findings.refits.append(refit)
        if refit.differing and self.findings.divergence is None:
            tensor = refit.differing[0]
            layer = next((int(part) for part in tensor.split(".") if part.isdecimal()), None)
            self.findings.divergence = Divergence(layer=layer, operator="refit", tensor=tensor)
            self.explained = True

    def _bench(self) -> None:
        """The verdict is about bits, and stands whatever becomes of the timing."""
        sides = self.sides
        try:
            self.findings.bench = measure(self.config, sides.logs, self.display, sides.launchers)
        except (Inconclusive, UsageError) as error:
            self.findings.not_covered["bench"] = str(error)

    def _take_stock(self) -> None:
        """Note what has run so far, and localise the first failure."""
        facts = {role: self.sides.facts(role) for role in ROLES}
        for role in ROLES:
            self.findings.add_side(role, facts[role])
        self.findings.precision = audit(self.sides.assignment, facts)
        if self.explained or not self.findings.differ(self.step):
            return
        from certify.localising import localise

        self.explained = True
        try:
            with self.display.stage("localising"):
                self.findings.divergence = localise(self.sides, self.exchanges, self.folder)
        except Exception as error:
            # The bits are known to differ, whatever became of the explanation.
            self.findings.not_covered["explain"] = f"it ended the run at step {self.step}: {error}"
            raise Stopped from None
