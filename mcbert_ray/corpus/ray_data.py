"""The `prepare` stage, which runs the corpus builder's jobs on Ray Data."""

import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

import ray

from mcbert_ray.config.experiment import Experiment
from mcbert_ray.corpus.build import CorpusBuilder
from mcbert_ray.corpus.preflight import validate_corpus_size
from mcbert_ray.corpus.summary import log_summary
from mcbert_ray.errors import McbertError
from mcbert_ray.progress import Progress

_ZERO_CPU_NODE_CONCURRENCY = 4


def prepare_corpus(experiment: Experiment, progress: Progress) -> None:
    """Build the corpus of `experiment`, log the corpus summary, and validate the row count."""
    assert experiment.corpus
    manifest = CorpusBuilder(experiment.corpus, experiment.run, progress, run_on_ray).build_corpus()
    log_summary(manifest, experiment.corpus, progress)
    validate_corpus_size(experiment)


def run_on_ray(job: Callable[[int], None], job_indices: list[int], on_driver_node: bool) -> Iterator[object]:
    """Call `job` with each of `job_indices` in Ray Data tasks. Implements `JobRunner`."""
    import ray.data  # a slow import, which a corpus with one job per step does not need

    def run_job(batch: dict[str, Any]) -> dict[str, list[str]]:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # a job has one core
        try:
            job(job_indices[batch["id"].item()])
        except McbertError as error:  # returned as a value, since Ray prints the traceback of a failed task
            return {"error": [str(error)]}
        return {"error": [""]}

    logging.getLogger("ray.data").setLevel(logging.ERROR)
    dataset = ray.data.range(len(job_indices), override_num_blocks=len(job_indices))
    dataset.context.enable_progress_bars = dataset.context.print_on_execution_start = False
    map_options = _get_driver_node_options() if on_driver_node else {}
    error_dataset = dataset.map_batches(run_job, batch_size=None, **map_options)
    for batch in error_dataset.iter_batches(batch_size=None, prefetch_batches=0):
        if error_message := batch["error"][0]:
            raise McbertError(error_message)
        yield None


def _get_driver_node_options() -> dict[str, Any]:
    """Return the `map_batches` options that schedule tasks on this node, which may have no CPU resource.

    Local files may exist on this node only.
    """
    node_id = ray.get_runtime_context().get_node_id()
    options: dict[str, Any] = {"label_selector": {"ray.io/node-id": node_id}}
    if not next(node for node in ray.nodes() if node["NodeID"] == node_id)["Resources"].get("CPU"):
        options |= {"num_cpus": 0, "compute": ray.data.TaskPoolStrategy(size=_ZERO_CPU_NODE_CONCURRENCY)}
    return options
