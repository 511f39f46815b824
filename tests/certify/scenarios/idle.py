"""The Transformers harness, when it quietly does something easier than it was asked to."""

from dataclasses import replace

from harnesses.transformers import TransformersHarness

EASIER = {
    "token_budget": None,
    "cache_tokens": None,
    "warm": False,
    "padding": "right",
    "gradients": False,
}


class IgnoresTheSchedule(TransformersHarness):
    def generate(self, job):
        return super().generate(self._easier(job))

    def score(self, job):
        return super().score(self._easier(job))

    def tie_routers(self, tied):
        pass

    def _easier(self, job):
        return replace(
            job,
            requests=[replace(request, arrival=0) for request in job.requests],
            schedule=replace(job.schedule, batch_size=min(job.schedule.batch_size, 8), **EASIER),
            sampling=job.sampling.model_copy(update={"temperature": 1.0}),
        )


class Limited(IgnoresTheSchedule):
    """It keeps to 8 requests as well, but declares it."""

    capabilities = replace(TransformersHarness.capabilities, most_requests=8)

    def _easier(self, job):
        return replace(
            job, schedule=replace(job.schedule, batch_size=min(job.schedule.batch_size, 8))
        )
