import pytest

from deployments.shared.errors import ConfigError
from deployments.shared.settings import ModelSettings
from graph.sizing import place


def models(*changes):
    return [ModelSettings(model=f"m{index}", **change) for index, change in enumerate(changes)]


def test_on_two_cores_all_models_share_them_and_none_gets_a_second_replica():
    placements = place(models({}, {"autoscaling": {"min_replicas": 3}}, {}), [{"CPU": 2}])
    assert sum(placement.actor_options["num_cpus"] for placement in placements) <= 2
    for placement in placements:
        assert (placement.resources.device, placement.resources.threads) == ("cpu", 2)
        assert (placement.min_replicas, placement.max_replicas, placement.resources.shares_cores) == (
            1,
            1,
            True,
        )
    assert "only 1 of its 3 resting replicas" in placements[1].note


def test_more_cores_allow_more_replicas():
    (placement,) = place(models({"threads": 4}), [{"CPU": 8}, {"CPU": 8}, {}])
    assert (placement.max_replicas, placement.resources.shares_cores) == (4, False)


@pytest.mark.parametrize(("gpus", "share"), [(1, 0.33), (2, 0.5), (3, 1), (8, 1)])
def test_gpus_are_shared_only_as_far_as_needed(gpus, share):
    *on_gpu, on_cpu = place(
        models({}, {}, {"device": "cuda"}, {"device": "cpu"}), [{"CPU": 4}, {"GPU": gpus}]
    )
    assert [(p.resources.device, p.actor_options["num_gpus"], p.will_wait) for p in on_gpu] == [
        ("cuda", share, False)
    ] * 3
    assert on_cpu.resources.device == "cpu"


def test_a_fixed_share_leaves_the_rest_to_the_others():
    placements = place(models({"num_gpus": 0.5}, {}, {}), [{"GPU": 1}])
    assert [placement.actor_options["num_gpus"] for placement in placements] == [0.5, 0.25, 0.25]


def test_cuda_never_falls_back():
    (placement,) = place(models({"device": "cuda"}), [{"CPU": 2}])
    assert (placement.actor_options["num_gpus"], placement.will_wait) == (1, True)
    assert "wait for a node" in placement.note


def test_a_replica_that_no_node_can_hold():
    with pytest.raises(ConfigError, match="asks for 8 threads, and the largest node has 2"):
        place(models({"threads": 8}), [{"CPU": 2}])
