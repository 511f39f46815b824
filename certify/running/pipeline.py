"""The stages of a run: prepare, plan, generate, score."""

import os
from pathlib import Path

from certify.config.schema import ROLES, Config, Role
from certify.errors import UsageError
from certify.inputs.model import resolve_model, tokenizer_digest, weights_digest
from certify.inputs.prompts import load_prompts
from certify.protocol import Capabilities, Setup
from certify.report.provenance import allowed_environment
from certify.running.baseline import Yardstick, tokenise
from certify.running.display import Display
from certify.running.findings import Findings
from certify.running.jobs import Generated, Generator, pair_up, run_control, run_job
from certify.running.support import check_capabilities, check_config
from certify.running.worker import Worker
from certify.scenarios.accuracy import PASSAGE, accuracy_job
from certify.scenarios.scenario import Plan, Workload
from certify.scenarios.suites import SUITES


class Pipeline:
    """The workers start together but hold the model in turn, so one copy of it must fit."""

    def __init__(self, config: Config, logs: Path, display: Display) -> None:
        self.config, self.logs, self.display = config, logs, display
        self.findings = Findings(config, environment=allowed_environment(os.environ))
        self.workers: dict[str, Worker] = {}
        self.capabilities: dict[Role, Capabilities] = {}

    def run(self) -> None:
        with self.display.stage("starting the engines"):
            workload = self._start()
        plan = SUITES[self.config.suite](workload)
        self.findings.not_covered |= plan.not_covered
        yardstick = self._yardstick(workload) if self.config.accuracy else None
        self.workers["reference"].close()
        self._score(self._generate(plan), yardstick)

    def close(self) -> None:
        for worker in self.workers.values():
            worker.close()

    def _start(self) -> Workload:
        config, findings = self.config, self.findings
        check_config(config)
        prompts = load_prompts(config.prompts)
        model = resolve_model(config.model)
        reference = self._spawn("reference", None, {})
        reference.send("open", "certify.models", "reference", config, model)
        for role in ROLES:
            side = config.side(role)
            worker = self._spawn(role, side.python, side.environment)
            worker.send("open", "certify.harnesses", side.engine, Setup(config, role, model))
        findings.digests |= {"weights": weights_digest(model), "tokenizer": tokenizer_digest(model)}

        reference.receive()
        for role in ROLES:
            can = self.workers[role].receive()
            if not isinstance(can, Capabilities):
                engine = config.side(role).engine
                raise UsageError(f"{role}.engine={engine} is no certify.protocol.Harness.")
            check_capabilities(config, role, can)
            self.capabilities[role] = can
            findings.editable_installs |= self.workers[role].call("editable_installs")
        workload = tokenise(reference, config, prompts, self.capabilities)
        findings.substitutions += reference.call("substitutions")
        findings.add_digest("prompts", workload.prompts)
        return workload

    def _spawn(self, name: str, python: str | None, env: dict[str, str]) -> Worker:
        timeout, progress = self.config.timeout, self.display.advance
        self.workers[name] = Worker(name, self.logs, timeout, progress, python, env)
        return self.workers[name]

    def _yardstick(self, workload: Workload) -> Yardstick:
        reference = self.workers["reference"]
        synthetic = self.config.model.weights == "synthetic"
        job = accuracy_job(workload, None if synthetic else reference.call("encode_text", PASSAGE))
        with self.display.stage("computing the reference", 2 * job.tokens):
            return Yardstick.make(reference, self.config, job)

    def _generate(self, plan: Plan) -> list[Generated]:
        worker = self._load("generation")
        generator = Generator(self.capabilities["generation"].forcing)
        tokens = sum(it.new_tokens for scenario in plan.scenarios for it in scenario.requests)
        with self.display.stage("generating", tokens):
            generated = [generator.generate(worker, scenario) for scenario in plan.scenarios]
        self._finish("generation")
        return generated

    def _score(self, generated: list[Generated], yardstick: Yardstick | None) -> None:
        worker, findings = self._load("training"), self.findings
        jobs = [each.scoring_job() for each in generated]
        with self.display.stage("scoring", sum(job.tokens for job in jobs)):
            scored = [run_job(worker, "score", job) for job in jobs]
        for index, (each, job, outcome) in enumerate(zip(generated, jobs, scored, strict=True)):
            findings.pairs += pair_up(job, each.outcome, outcome, scenario=index, step=0)
            findings.scenarios.append(each.describe(outcome.activity))
        job, clean = min(zip(jobs, scored, strict=True), key=lambda done: done[0].tokens)
        with self.display.stage("planting the control", job.tokens):
            findings.control = run_control(worker, job, clean)
        if yardstick is not None:
            with self.display.stage("checking accuracy", yardstick.job.tokens):
                findings.accuracy = yardstick.measure(worker)
        self._finish("training")

    def _load(self, role: Role) -> Worker:
        with self.display.stage(f"loading for {role}"):
            self.workers[role].call("load")
        return self.workers[role]

    def _finish(self, role: Role) -> None:
        self.findings.add_side(role, self.workers[role].call("facts"))
        self.workers[role].close()
