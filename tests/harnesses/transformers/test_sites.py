"""A trace of each new block shows its points, with the same rows however a batch is laid out."""

import numpy as np
import pytest

from certify.protocol import Job, Schedule
from harnesses import tracing
from harnesses.transformers import TransformersHarness
from tests.harnesses.megatron.forked import small_config
from tests.harnesses.megatron.test_gradients import REQUESTS, loaded
from tests.harnesses.transformers.test_block_runs import PRESETS

pytestmark = pytest.mark.slow
ENGINES = "generation.engine=transformers", "training.engine=transformers"


@pytest.mark.parametrize("preset", PRESETS)
def test_every_point_is_seen_and_belongs_to_its_token(preset):
    config = small_config(*ENGINES, "model.layers=3", model=preset)
    harness, found = loaded(TransformersHarness, config, "training"), []
    watched = {request.id: len(request.sequence) for request in REQUESTS}
    for schedule in Schedule(1), Schedule(3, padding="left"):
        trace = tracing.trace(harness, "score", Job(REQUESTS, config.sampling, schedule), watched)
        seen = zip(trace["points"][:-3], trace["seen"], strict=False)  # Less the head's.
        assert [point[:2] for point, rows in seen if not rows.all()] == []
        order = np.lexsort(trace["rows"][:, 1:].T)
        found.append(trace["hashes"][:, order])
    assert (found[0] == found[1]).all()
