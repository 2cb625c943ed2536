import pytest

from mcbert_ray.cluster.allocation import ResourceAllocation
from mcbert_ray.config.load import load_experiment
from mcbert_ray.errors import McbertError
from mcbert_ray.pretrain.store import create_expected_plans
from mcbert_ray.pretrain.worker_allocation import allocate_workers


def get_allocations(experiment, device, device_count):
    """Return each replica's maximum worker count and devices per worker."""
    allocations = allocate_workers(
        experiment, ResourceAllocation(device, device_count), cores_per_node=device_count
    )
    return {
        name: (allocation.max_workers, allocation.devices_per_worker)
        for name, allocation in allocations.items()
    }


def test_allocation_divides_devices_and_reassigns_only_gpus_of_finished_models(tmp_path):
    experiment = load_experiment("paper", [f"storage={tmp_path}"])
    assert get_allocations(experiment, "GPU", 8) == {"roberta": (3, 1), "electra": (3, 1), "mcbert": (2, 1)}
    cpu_allocations = get_allocations(experiment, "CPU", 8)
    assert cpu_allocations == {"roberta": (1, 3), "electra": (1, 3), "mcbert": (1, 2)}
    for checkpoint in create_expected_plans(experiment)[0].checkpoints:
        checkpoint.record_file.write_record({})
    assert get_allocations(experiment, "GPU", 8) == {"electra": (4, 1), "mcbert": (4, 1)}
    assert get_allocations(experiment, "CPU", 8) == cpu_allocations


def test_allocation_raises_if_min_workers_exceed_capacity(tmp_path):
    with pytest.raises(McbertError, match="9 workers need 9 GPUs"):
        get_allocations(
            load_experiment("paper", [f"storage={tmp_path}", "pretrain.workers=[9, 16]"]), "GPU", 8
        )
