"""Validates the stored pre-training files against the experiment. Needs neither torch nor Ray."""

import math

from mcbert_ray.checkpoints.index import Checkpoint, list_expected_checkpoints
from mcbert_ray.config.duration import Duration
from mcbert_ray.config.experiment import Experiment
from mcbert_ray.corpus.manifest import Manifest, Vocabulary
from mcbert_ray.errors import McbertError
from mcbert_ray.pretrain.plan import PretrainPlan, create_plans
from mcbert_ray.pretrain.provenance import Replica, list_replicas, read_corpus_fingerprint
from mcbert_ray.pretrain.search_results import list_unfinished_searches, read_search_trials, validate_searches
from mcbert_ray.storage.path import CorruptedFileError

_BUDGET_NAME_TOLERANCE = 1e-5  # relative; a directory name rounds its FLOP budget to 6 significant digits


def is_pretraining_complete(experiment: Experiment) -> bool:
    """Return whether every checkpoint of the experiment's trained models is complete."""
    checkpoints = list_expected_checkpoints(experiment)
    return all(
        checkpoint.is_complete()
        for checkpoint in checkpoints
        if checkpoint.model_name in experiment.trained_models
    )


def validate_pretraining(experiment: Experiment) -> None:
    """Raise on changed settings and infeasible budgets. The corpus need not be prepared."""
    _validate_replicas(experiment)
    for checkpoint in list_expected_checkpoints(experiment):
        if checkpoint.model_name in experiment.trained_models and checkpoint.is_complete():
            _validate_budget(
                checkpoint, experiment.trained_models[checkpoint.model_name].budgets[checkpoint.budget_name]
            )
    if experiment.trained_models and not is_pretraining_complete(experiment):
        create_expected_plans(experiment)


def create_expected_plans(experiment: Experiment) -> list[PretrainPlan]:
    """Return every replica's plan, assuming `corpus.vocab_size` tokens until the corpus is prepared."""
    assert experiment.corpus
    if experiment.layout.manifest_file.exists():
        return create_plans(
            experiment, Manifest.from_directory(experiment.layout.corpus_directory).vocabulary
        )
    vocab_size = experiment.corpus.vocab_size
    return create_plans(
        experiment, Vocabulary(size=vocab_size, pad=0, cls=2, sep=3, mask=4, nota=5, special=tuple(range(6)))
    )


def prepare_unfinished_plans(experiment: Experiment) -> list[PretrainPlan]:
    """Write each replica's settings record, and return the plans that have a missing checkpoint."""
    corpus_fingerprint = Manifest.from_directory(experiment.layout.corpus_directory).fingerprint
    for replica in _validate_replicas(experiment):
        replica.write_records(corpus_fingerprint)
    return [plan for plan in create_expected_plans(experiment) if not plan.is_done]


def depends_on_corpus(experiment: Experiment) -> bool:
    """Return whether a model has search trials or `artifact_files`, which require an unchanged corpus."""
    has_search_trials = any(read_search_trials(experiment, model) for model in experiment.trained_models)
    return has_search_trials or any(replica.artifact_files for replica in list_replicas(experiment))


def _validate_replicas(experiment: Experiment) -> list[Replica]:
    replicas, corpus_fingerprint = list_replicas(experiment), read_corpus_fingerprint(experiment.layout)
    for replica in replicas:
        replica.validate_records(corpus_fingerprint)
    validate_searches(experiment, corpus_fingerprint)
    unfinished_searches = list_unfinished_searches(experiment)
    for replica in replicas:
        if replica.artifact_files and replica.model_name in unfinished_searches:
            search_directory = experiment.layout.get_search_directory(replica.model_name)
            raise McbertError(
                f"models.{replica.model_name}.search: {search_directory} has fewer trials than "
                "search.trials, and a new search may select different settings than those of "
                f"{replica.artifact_files[0].parent}. Restore the search directory from a backup, or give "
                "the model a new name."
            )
    return replicas


def _validate_budget(checkpoint: Checkpoint, budget: Duration) -> None:
    record = checkpoint.read_record()
    if budget.unit == "steps":
        is_match = record["step"] == budget.value
    else:
        is_match = math.isclose(record["flops"], budget.value, rel_tol=_BUDGET_NAME_TOLERANCE)
    if not is_match:
        error_text = f"is from step {record['step']} ({record['flops']:.6g} FLOPs), not from {budget}"
        raise CorruptedFileError.from_file(checkpoint.record_file, error_text)
