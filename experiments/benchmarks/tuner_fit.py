"""Measure `Tuner.fit` with a `Searcher` against the sweep's scheduling requirements.

    python -m experiments.benchmarks.tuner_fit overhead [--trial-count 23040]
    python -m experiments.benchmarks.tuner_fit packing

sweep_overhead.py runs the same number of empty trials on the sweep's controller. If a Ray release passes both
measurements, the controller subclass can be replaced by the public API.
"""

import resource
import tempfile
import time
from itertools import pairwise
from typing import Any

import typer

from mcbert_ray.cluster.connection import connect_to_ray

WINDOW_COUNT = 10
NODE_COUNT = 4
TRIALS_PER_GPU = 4

app = typer.Typer()


def run_sleeping_trials(
    trial_count: int, concurrency: int, resources: dict[str, float], trial_seconds: float
) -> list[dict[str, Any]]:
    """Run `trial_count` trials that sleep for `trial_seconds`; return their results in completion order."""
    import ray
    from ray import tune

    results: list[dict[str, Any]] = []

    class SleepingTrainable(tune.Trainable):
        def reset_config(self, new_config: dict) -> bool:
            return True

        def step(self) -> dict:
            time.sleep(trial_seconds)
            return {"score": 0.0, "done": True, "node_id": ray.get_runtime_context().get_node_id()}

    class RecordingSearcher(tune.search.Searcher):
        def suggest(self, trial_id: str) -> dict:
            return {"seed": len(results)}

        def on_trial_complete(self, trial_id: str, result: dict | None = None, error: bool = False) -> None:
            timestamps = {"wall_seconds": time.perf_counter(), "cpu_seconds": time.process_time()}
            results.append({"node_id": result["node_id"], **timestamps})

        def save(self, checkpoint_path: str) -> None:
            """Save nothing: the sweep's state is its stored trials."""

    with tempfile.TemporaryDirectory() as storage_directory:
        tune.Tuner(
            tune.with_resources(SleepingTrainable, resources),
            tune_config=tune.TuneConfig(
                search_alg=tune.search.ConcurrencyLimiter(RecordingSearcher("score", "max"), concurrency),
                num_samples=trial_count,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(
                storage_path=storage_directory,
                verbose=0,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
    return results


@app.command("overhead")
def measure_overhead(trial_count: int = 23_040) -> None:
    """Print the driver's time per empty trial as the number of finished trials grows."""
    with connect_to_ray():
        results = run_sleeping_trials(trial_count + 1, concurrency=2, resources={"CPU": 1}, trial_seconds=0)
    window_size = trial_count // WINDOW_COUNT
    for window_number, (first_result, last_result) in enumerate(pairwise(results[::window_size]), 1):
        wall_ms, cpu_ms = (
            1000 * (last_result[clock_name] - first_result[clock_name]) / window_size
            for clock_name in ("wall_seconds", "cpu_seconds")
        )
        print(
            f"up to trial {window_number * window_size}: "
            f"{wall_ms:.0f} ms per trial, {cpu_ms:.0f} ms of driver CPU"
        )
    print(f"driver peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")


@app.command("packing")
def measure_packing() -> None:
    """Print how many logical GPUs (one per node) are occupied by concurrent trials that total one GPU."""
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0})
    try:
        for _ in range(NODE_COUNT):
            cluster.add_node(num_cpus=TRIALS_PER_GPU, num_gpus=1, object_store_memory=10**8)
        ray.init(address=cluster.address)
        results = run_sleeping_trials(
            3 * TRIALS_PER_GPU, TRIALS_PER_GPU, {"GPU": 1 / TRIALS_PER_GPU}, trial_seconds=10
        )
    finally:
        ray.shutdown()
        cluster.shutdown()
    gpu_count = len({result["node_id"] for result in results})
    print(
        f"{TRIALS_PER_GPU} concurrent trials of 1/{TRIALS_PER_GPU} GPU "
        f"occupied {gpu_count} of {NODE_COUNT} GPUs"
    )


if __name__ == "__main__":
    app()
