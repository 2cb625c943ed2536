"""Estimate an experiment's workload, without network access if the sizes of its remote inputs are known."""

from dataclasses import dataclass

from mcbert_ray.checkpoints.index import PUBLISHED_BUDGET
from mcbert_ray.checkpoints.pretrained import read_architecture
from mcbert_ray.config.experiment import Experiment
from mcbert_ray.config.pretrain import PretrainedModelConfig, TrainedModelConfig
from mcbert_ray.config.sweep import SweepConfig
from mcbert_ray.config.tasks import TaskConfig
from mcbert_ray.corpus.manifest import Manifest
from mcbert_ray.corpus.preflight import validate_corpus_sources
from mcbert_ray.corpus.readers.files import list_source_files
from mcbert_ray.corpus.readers.probe import probe_expansion
from mcbert_ray.model.architecture import Architecture
from mcbert_ray.pretrain.plan import RESUME_STATE_COUNT, PretrainPlan
from mcbert_ray.pretrain.store import create_expected_plans
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.storage.run_layout import TASK_RECORD_NAME, RunLayout
from mcbert_ray.sweep.preflight import get_max_trial_count
from mcbert_ray.tasks.readers.custom import read_custom_task
from mcbert_ray.tasks.readers.glue import GLUE_TASK_SPECS, read_glue_task
from mcbert_ray.tasks.store import read_task_record

CHARACTERS_PER_TOKEN = 4.6
SHARD_BYTES_PER_TOKEN = 2
TRIAL_BYTES = 4000  # excluding the trial's predictions
GLUE_TOKENS_PER_EXAMPLE = {
    "cola": 11,
    "sst2": 13,
    "mrpc": 53,
    "stsb": 28,
    "qqp": 31,
    "mnli": 41,
    "qnli": 48,
    "rte": 70,
}
# The fallback for a pretrained model whose architecture the built-in encoder does not implement.
BERT_BASE = Architecture(30522, 512, layers=12, width=768, ffn=3072, heads=12, embedding_size=768)


@dataclass(frozen=True)
class CorpusSize:
    token_count: float
    provenance: str  # how `token_count` was obtained, for the summary
    is_prepared: bool = False


@dataclass(frozen=True)
class TaskSize:
    name: str
    train_row_count: int
    dev_row_count: int
    tokens_per_example: float


@dataclass(frozen=True)
class Workload:
    """An experiment's pre-training plans and sweep. Step and trial counts of a search are upper bounds."""

    corpus: CorpusSize | None  # None if nothing is pre-trained, or if the size is unknown
    plans: list[PretrainPlan]
    search_step_counts: dict[str, int]  # by plan name
    checkpoint_architectures: list[Architecture]  # one architecture per checkpoint
    sweep: SweepConfig | None
    tasks: list[TaskSize]
    trials_per_cell: int  # for one checkpoint on one task

    @property
    def trial_count(self) -> int:
        return len(self.checkpoint_architectures) * len(self.tasks) * self.trials_per_cell

    def estimate_disk_bytes(self) -> float:
        """Return the total size of the corpus shards, checkpoints, resume states and trials."""
        shard_bytes = SHARD_BYTES_PER_TOKEN * self.corpus.token_count if self.corpus else 0
        checkpoint_bytes = sum(
            4 * architecture.parameter_count for architecture in self.checkpoint_architectures
        )
        # A resume state has each weight and its two optimizer moments, in fp32.
        resume_state_bytes = sum(
            12 * RESUME_STATE_COUNT * _count_parameters(plan) for plan in self.plans if plan.last_step
        )
        epoch_count = self.sweep.epochs if self.sweep else 0
        trial_bytes_by_task = [TRIAL_BYTES + epoch_count * task.dev_row_count / 4 for task in self.tasks]
        mean_trial_bytes = sum(trial_bytes_by_task) / max(1, len(self.tasks))
        return shard_bytes + checkpoint_bytes + resume_state_bytes + self.trial_count * mean_trial_bytes


def estimate_workload(experiment: Experiment) -> Workload:
    """Return the workload of a complete run of `experiment`, without writing anything."""
    layout, sweep = experiment.layout, experiment.sweep
    plans = create_expected_plans(experiment) if experiment.trained_models else []
    architectures = [plan.setup.main for plan in plans for _ in plan.checkpoints]
    for name, model in experiment.models.items():
        if isinstance(model, PretrainedModelConfig):
            cache_directory = layout.get_checkpoint_directory(name, PUBLISHED_BUDGET)
            architectures.append(read_architecture(model.pretrained, cache_directory) or BERT_BASE)
    tasks = [_estimate_task_size(task, sweep.data, layout) for task in sweep.tasks] if sweep else []
    trained_models = experiment.trained_models
    return Workload(
        corpus=_estimate_corpus_size(experiment) if plans else None,
        plans=plans,
        search_step_counts={
            plan.name: _count_search_steps(plan, trained_models[plan.model_name]) for plan in plans
        },
        checkpoint_architectures=architectures,
        sweep=sweep,
        tasks=tasks,
        trials_per_cell=get_max_trial_count(experiment),
    )


def _count_parameters(plan: PretrainPlan) -> int:
    """Return the parameter count of `plan`'s encoder and controller, counting shared embeddings once."""
    main_architecture, *controller_architectures = plan.objective.list_architectures(plan.setup)
    return main_architecture.parameter_count + sum(
        architecture.parameter_count - architecture.vocab_size * architecture.embedding_size
        for architecture in controller_architectures
    )


def _count_search_steps(plan: PretrainPlan, model: TrainedModelConfig) -> int:
    """Return the step count of `model`'s search without pruning, or 0 unless `plan` is the first replica."""
    if not model.search or plan.seed != model.seed:
        return 0
    return model.search.trials * model.search.length.resolve_unit(model.training_duration).to_steps(
        plan.flops_per_step
    )


def _estimate_corpus_size(experiment: Experiment) -> CorpusSize | None:
    """Return the corpus size from the manifest, else `corpus.expected_tokens`, else local files, or None."""
    corpus, layout = experiment.corpus, experiment.layout
    assert corpus
    if layout.manifest_file.exists():
        manifest = Manifest.from_directory(layout.corpus_directory)
        row_count = sum(shard.rows for shard in manifest.train)
        return CorpusSize(row_count * manifest.sequence_length, "prepared", is_prepared=True)
    local_sources = [source for source in corpus.sources if StoragePath.parse(source.path).is_local]
    if local_sources:
        local_corpus = corpus.model_copy(update={"sources": local_sources})
        validate_corpus_sources(experiment.model_copy(update={"corpus": local_corpus}))
    total_bytes = 0
    for source in local_sources:
        files = list_source_files(source, layout.root).files
        probe_expansion(source, files)
        total_bytes += sum(file.byte_count for file in files)
    if corpus.expected_tokens:
        return CorpusSize(corpus.expected_tokens, "from corpus.expected_tokens")
    if len(local_sources) == len(corpus.sources):
        return CorpusSize(total_bytes / CHARACTERS_PER_TOKEN, "estimated from the file sizes")
    return None


def _estimate_task_size(task_config: TaskConfig, glue_directory: str, layout: RunLayout) -> TaskSize:
    """Return the size of `task_config`'s task. A remote GLUE task's size is known without a download."""
    name = task_config.name
    if task_config.is_glue and not StoragePath.parse(glue_directory).is_local:
        return TaskSize(
            name,
            GLUE_TASK_SPECS[name].train_row_count,
            GLUE_TASK_SPECS[name].dev_row_count,
            GLUE_TOKENS_PER_EXAMPLE[name],
        )
    is_stored = (layout.get_task_directory(name) / TASK_RECORD_NAME).exists()
    is_disjoint = not is_stored or read_task_record(layout.root, name).is_disjoint
    task = (
        read_glue_task(StoragePath.parse(glue_directory), name)
        if task_config.is_glue
        else read_custom_task(task_config, is_disjoint)
    )
    character_count = sum(map(len, task.train.texts + (task.train.pairs or [])))
    tokens_per_example = 2 + character_count / len(task.train) / CHARACTERS_PER_TOKEN
    return TaskSize(name, len(task.train), len(task.dev), tokens_per_example)
