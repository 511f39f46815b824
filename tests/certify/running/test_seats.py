"""Where the ranks of a job of several nodes go."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from certify.core.errors import UsageError
from certify.running.launchers import Rendezvous
from certify.running.seats import Host, seat_ranks


def cluster(nodes, gpus, tasks=1, bound=False):
    """Each node's tasks see all its GPUs, or with `bound` only their share."""
    hosts = []
    for node in range(nodes):
        cards = tuple(f"{node}/{index}" for index in range(gpus))
        hosts += [Host(str(node), cards[task::tasks] if bound else cards) for task in range(tasks)]
    return hosts


def cards(hosts, sizes, together=True):
    sides = seat_ranks(hosts, sizes, together)
    return [[hosts[seat.launcher].gpus[seat.slot] for seat in side] for side in sides]


def nodes_of(side):
    return {card.partition("/")[0] for card in side}


@pytest.mark.parametrize("tasks, bound", [(1, False), (8, False), (8, True)])
def test_sides_that_fit_on_a_node_stay_on_one(tasks, bound):
    training, generation = cards(cluster(2, 8, tasks, bound), [8, 8])
    assert (nodes_of(training), nodes_of(generation)) == ({"0"}, {"1"})
    assert len({*training, *generation}) == 16


def test_two_nodes_train_and_the_third_generates():
    training, generation = cards(cluster(3, 8), [16, 8])
    assert (nodes_of(training), nodes_of(generation)) == ({"0", "1"}, {"2"})


def test_a_side_passes_over_a_node_that_has_room_for_only_part_of_it():
    assert nodes_of(cards(cluster(2, 8), [6, 4])[1]) == {"1"}


def test_sides_that_take_turns_each_get_a_gpu_for_every_rank():
    assert [len(set(side)) for side in cards(cluster(1, 8, 2), [8, 8], False)] == [8, 8]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.integers(1, 3),
    st.sampled_from([(1, 1), (4, 1), (4, 2), (8, 1), (8, 8)]),
    st.booleans(),
    st.lists(st.integers(1, 20), min_size=1, max_size=2),
)
def test_no_gpu_is_shared_while_another_is_idle(nodes, shape, bound, sizes):
    sides = cards(cluster(nodes, *shape, bound), sizes)
    assert [len(side) for side in sides] == sizes
    load = Counter(card for side in sides for card in side)
    assert len(load) == min(sum(sizes), nodes * shape[0])
    assert max(load.values()) - min(load.values()) <= 1


@pytest.mark.parametrize(
    "variables, nodes",
    [
        (("RANK", "WORLD_SIZE", "LOCAL_RANK"), "GROUP_WORLD_SIZE"),
        (("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"), "SLURM_STEP_NUM_NODES"),
    ],
)
def test_a_name_on_loopback_is_refused_only_for_several_nodes(monkeypatch, variables, nodes):
    given = dict(zip(variables, "020", strict=True), MASTER_ADDR="localhost", MASTER_PORT="29500")
    for name, value in (given | {nodes: "1"}).items():
        monkeypatch.setenv(name, value)
    assert Rendezvous.find().host == "localhost"
    monkeypatch.setenv(nodes, "2")
    with pytest.raises(UsageError, match="Set MASTER_ADDR to the first node's IP address"):
        Rendezvous.find()
