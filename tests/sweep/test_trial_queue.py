from dataclasses import replace

from mcbert_ray.config.sweep import SweepProtocol
from mcbert_ray.model.architecture import Architecture
from mcbert_ray.sweep.gpu_memory import compute_trials_per_gpu, estimate_trial_bytes
from mcbert_ray.sweep.trial_queue import ActiveCell, TrialQueue
from mcbert_ray.sweep.trials import SweepCell
from tests.sweep.fakes import mark_trial_failed

GRID_PROTOCOL = SweepProtocol(learning_rates=[1e-5], batch_sizes=[16, 32], seeds=2, search="grid")


def create_cell(task):
    return SweepCell("a", 0, "published", task)


def create_queue(**epoch_costs):
    trial_queue = TrialQueue(GRID_PROTOCOL, len(epoch_costs))
    for task, epoch_cost in epoch_costs.items():
        trial_queue.add_cell(ActiveCell(create_cell(task), None, None, 0, "", epoch_cost, 0, {}))
    return trial_queue


def test_pop_trial_returns_longest_trials_first():
    trial_queue = create_queue(short=1, long=9)
    pop_order = [
        (trial.cell.task, trial.settings.batch_size) for _, trial in iter(trial_queue.pop_trial, None)
    ]
    assert pop_order == [(task, batch_size) for task in ("long", "short") for batch_size in (16, 16, 32, 32)]


def test_pop_trial_prefers_previous_cell_and_balances_cells_of_equal_cost():
    trial_queue = create_queue(short=1, long=9, equally_long=9)
    assert {trial_queue.pop_trial()[1].cell.task for _ in range(2)} == {"long", "equally_long"}
    tasks = [trial_queue.pop_trial(create_cell("short"))[1].cell.task for _ in range(5)]
    assert tasks == ["short"] * 4 + ["long"]


def test_queue_does_not_retry_failed_trial():
    trial_queue = create_queue(short=1)
    first_trial, *remaining_trials = [trial for _, trial in iter(trial_queue.pop_trial, None)]
    trial_queue.requeue_trial(first_trial)
    assert trial_queue.pop_trial()[1] == first_trial
    trial_queue.finish_trial(mark_trial_failed(first_trial))
    for trial in remaining_trials:
        trial_queue.finish_trial(replace(trial, status="done", scores=(1,)))
    assert trial_queue.is_empty and trial_queue.get_progress() == (4, 4)


def test_trials_per_gpu_increases_with_gpu_memory_and_is_positive():
    base_architecture = Architecture(32768, 512, 12, 768, 3072, 12, 768)
    trial_bytes = estimate_trial_bytes(base_architecture, SweepProtocol(), max_length=512)
    assert [
        compute_trials_per_gpu(gpu_memory_gib * 2**30, trial_bytes) for gpu_memory_gib in (8, 16, 24, 40, 80)
    ] == [
        1,
        1,
        2,
        3,
        4,
    ]
