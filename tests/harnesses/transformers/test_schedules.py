"""Chunks, caches, preemption and padding must leave stock Transformers' results as they were."""

import torch

from harnesses.transformers import caches
from tests.faults.running import only
from tests.inline import on_both_sides, run_inline

SCHEDULES = "left-padding", "packing", "arrivals", "off-grid-chunks", "preemption"
CACHES = "cold-cache", "partly-warm-cache"


def test_each_schedule_changes_only_the_rounding_of_stock_float32(tmp_path):
    settings = "suite=standard", "model.layers=2", "accuracy=false", "precision.dtype=fp32"
    with only(*SCHEDULES, *CACHES):
        report = run_inline(tmp_path / "run", *settings, *on_both_sides("stack=stock"))
    assert {scenario.name for scenario in report.scenarios} == {*SCHEDULES, *CACHES}
    assert not any(scenario.unmet for scenario in report.scenarios)
    assert report.verdict == "FAILED" and 0 < report.metrics.max_abs_diff < 1e-4


def test_the_prefix_cache_serves_the_longest_match_and_forgets_the_oldest(monkeypatch):
    monkeypatch.setattr(caches, "PREFIX_TOKENS", 8)
    prefixes = caches.PrefixCache()

    def store(*tokens):
        prefixes.store(tokens, [torch.tensor(tokens) * 10])

    store(1, 2, 3, 4)
    store(1, 2, 9)
    assert prefixes.find([1, 2, 3, 7])[0].tolist() == [10, 20, 30]
    assert prefixes.find([2, 3]) == []
    store(5, 6)
    assert prefixes.find([1, 2, 3, 7])[0].tolist() == [10, 20]
