"""One replica's pre-training, with every default resolved. Does not import torch."""

from dataclasses import dataclass
from typing import Any

from mcbert_ray.checkpoints.index import Checkpoint, list_expected_checkpoints
from mcbert_ray.checkpoints.pretrained import read_architecture
from mcbert_ray.config.experiment import Experiment
from mcbert_ray.config.objectives import UNTRAINED_NAME, ObjectiveSpec
from mcbert_ray.config.pretrain import TrainedModelConfig, get_head_count
from mcbert_ray.corpus.manifest import Vocabulary
from mcbert_ray.errors import McbertError
from mcbert_ray.objectives.flops import count_muon_flops
from mcbert_ray.objectives.loader import ObjectiveSource
from mcbert_ray.objectives.setup import MASK_RATE, Setup
from mcbert_ray.pretrain.recipes import RECIPES, Recipe
from mcbert_ray.pretrain.search_results import resolve_settings
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.storage.run_layout import RESUME_DIRECTORY_NAME, SETTINGS_NAME, RunLayout
from mcbert_ray.training.lr_schedule import get_lr_multiplier

MAX_DEFAULT_WARMUP_STEPS = 10_000
RESUME_STATE_COUNT = 2  # the number of resume states that are kept


@dataclass(frozen=True)
class PretrainPlan:
    run: StoragePath
    model_name: str
    directory: StoragePath  # holds the settings record, the metric history and the resume states
    settings: TrainedModelConfig
    objective: ObjectiveSource
    setup: Setup
    flops_per_step: int
    checkpoints: tuple[Checkpoint, ...]

    @property
    def name(self) -> str:
        """The replica's name: the model name, with the seed if the model has several seeds."""
        return self.directory.name

    @property
    def seed(self) -> int:
        return self.checkpoints[0].pretrain_seed

    @property
    def recipe(self) -> Recipe:
        return RECIPES[self.settings.recipe]

    @property
    def layout(self) -> RunLayout:
        return RunLayout(self.run)

    @property
    def initial_model_directory(self) -> StoragePath:
        return self.layout.get_initial_model_directory(self.model_name)

    @property
    def resume_directory(self) -> StoragePath:
        return self.directory / RESUME_DIRECTORY_NAME

    @property
    def settings_file(self) -> StoragePath:
        return self.directory / SETTINGS_NAME

    @property
    def is_done(self) -> bool:
        return all(checkpoint.is_complete() for checkpoint in self.checkpoints)

    @property
    def step_count(self) -> int:
        """The length of the learning rate schedule. Training ends at `last_step`, which may be earlier."""
        return self.settings.training_duration.to_steps(self.flops_per_step)

    @property
    def last_step(self) -> int:
        return max(map(self.get_checkpoint_step, self.checkpoints))

    @property
    def warmup_steps(self) -> int:
        """The number of warmup steps."""
        if warmup := self.settings.warmup:
            return warmup.to_warmup_steps(self.step_count)
        return min(MAX_DEFAULT_WARMUP_STEPS, self.step_count // 10)

    @property
    def peak_learning_rate(self) -> float:
        return self.settings.learning_rate or self.recipe.get_peak_learning_rate(self.setup.main.width)

    @property
    def tokens_per_step(self) -> int:
        return self.settings.batch_size * self.setup.length

    @property
    def validation_interval(self) -> int:
        """The number of steps between regular validations."""
        return min(5000, max(10, self.step_count // 10))

    @property
    def validation_row_count(self) -> int:
        """The maximum row count per validation, scaled so that validation takes about 2% of training."""
        return min(4096, max(32, self.validation_interval * self.settings.batch_size // 20))

    def get_checkpoint_step(self, checkpoint: Checkpoint) -> int:
        return self.settings.budgets[checkpoint.budget_name].to_steps(self.flops_per_step)

    def get_checkpoint_flops(self, checkpoint: Checkpoint) -> float:
        """Return the budget of `checkpoint` in FLOPs.

        A FLOP budget is not rounded to steps, so that models are compared at the same FLOP count.
        """
        budget = self.settings.budgets[checkpoint.budget_name]
        return budget.value if budget.unit == "flops" else float(budget.value * self.flops_per_step)

    def get_learning_rate(self, step: int) -> float:
        """Return the nonzero learning rate of the update that follows `step` finished updates."""
        return self.peak_learning_rate * get_lr_multiplier(
            step, self.warmup_steps, self.step_count, warmup_offset=1
        )

    def get_resolved_settings(self) -> dict[str, Any]:
        """Return the effective values of the settings that a default, a search or `init_from` may set."""
        main_architecture, *controller_architectures = self.objective.list_architectures(self.setup)
        size = {
            "layers": main_architecture.layers,
            "width": main_architecture.width,
            "ffn": main_architecture.ffn,
            "heads": main_architecture.heads,
        }
        if controller_architectures:
            size["controller_width"] = controller_architectures[0].width
        if self.settings.objective == UNTRAINED_NAME:
            return {"size": size}
        return {
            "size": size,
            "recipe": self.settings.recipe,
            "batch_size": self.settings.batch_size,
            "weight_decay": self.settings.weight_decay,
            "candidates": self.settings.candidates,
            "learning_rate": self.peak_learning_rate,
            "warmup": self.warmup_steps,
            "steps": self.step_count,
            "dropout": main_architecture.dropout,
            "mask_rate": self.setup.mask_rate,
        }


def create_plans(experiment: Experiment, vocabulary: Vocabulary) -> list[PretrainPlan]:
    """Return a plan for each replica of each trained model, with the best values of finished searches."""
    checkpoints_by_replica: dict[str, list[Checkpoint]] = {}
    for checkpoint in list_expected_checkpoints(experiment):
        if checkpoint.model_name in experiment.trained_models:
            checkpoints_by_replica.setdefault(checkpoint.directory.parent.name, []).append(checkpoint)
    settings_by_model = {
        model_name: resolve_settings(experiment, model_name) for model_name in experiment.trained_models
    }
    plans = []
    for replica_name, checkpoints in checkpoints_by_replica.items():
        model_name, directory = (
            checkpoints[0].model_name,
            experiment.layout.get_pretraining_directory(replica_name),
        )
        plans.append(
            create_plan(
                experiment,
                vocabulary,
                settings_by_model[model_name],
                model_name,
                directory,
                tuple(checkpoints),
            )
        )
    return plans


def create_plan(
    experiment: Experiment,
    vocabulary: Vocabulary,
    settings: TrainedModelConfig,
    model_name: str,
    directory: StoragePath,
    checkpoints: tuple[Checkpoint, ...],
) -> PretrainPlan:
    """Return the plan that trains `model_name` with `settings`, or raise if those settings are infeasible."""
    assert experiment.corpus
    sequence_length, objective = (
        experiment.corpus.sequence_length,
        ObjectiveSource.from_name(settings.objective),
    )
    initial_model_directory = experiment.layout.get_initial_model_directory(model_name)
    setup = _create_setup(settings, objective.spec, vocabulary, sequence_length, initial_model_directory)
    flops_per_step = round(objective.count_flops_per_token(setup) * settings.batch_size * sequence_length)
    if RECIPES[settings.recipe].uses_muon:
        flops_per_step += sum(map(count_muon_flops, objective.list_architectures(setup)))
    plan = PretrainPlan(
        experiment.run, model_name, directory, settings, objective, setup, flops_per_step, checkpoints
    )
    if settings.objective != UNTRAINED_NAME:
        _validate_schedule(plan, f"models.{model_name}")
        _validate_setup(plan, f"models.{model_name}")
    return plan


def _create_setup(
    settings: TrainedModelConfig,
    spec: ObjectiveSpec | None,
    vocabulary: Vocabulary,
    sequence_length: int,
    initial_model_directory: StoragePath,
) -> Setup:
    size, recipe = settings.size, RECIPES[settings.recipe]
    main_architecture = (
        read_architecture(settings.init_from, initial_model_directory)
        if settings.init_from
        else recipe.create_architecture(
            vocabulary.size, sequence_length, size.layers, size.width, size.ffn, size.heads
        )
    )
    if main_architecture is None:
        raise McbertError(
            f"init_from: {settings.init_from} has neither BERT's nor ModernBERT's architecture. "
            "Set init_from to a model with one of these architectures."
        )
    controller_width = size.controller_width
    controller_architecture = recipe.create_architecture(
        main_architecture.vocab_size,
        sequence_length,
        main_architecture.layers,
        controller_width,
        4 * controller_width,
        get_head_count(controller_width),
    )
    dropout_probability = recipe.dropout_probability if settings.dropout is None else settings.dropout
    default_mask_rate = recipe.mlm_mask_rate if spec and spec.uses_recipe_mask_rate else MASK_RATE
    return Setup(
        main_architecture.with_dropout(dropout_probability),
        controller_architecture.with_dropout(dropout_probability),
        vocabulary,
        sequence_length,
        settings.candidates,
        settings.loss_weight,
        mask_rate=settings.mask_rate or default_mask_rate,
        random_token_fraction=_get_random_token_fraction(settings, spec),
        uses_sharpness_warmup=recipe.uses_sharpness_warmup and not settings.init_from,
        projection_gain=None if settings.init_from else recipe.projection_gain,
    )


def _get_random_token_fraction(settings: TrainedModelConfig, spec: ObjectiveSpec | None) -> float:
    """Return the `random_token_fraction` of `settings.recipe`, unless `settings.init_from` is set.

    With `init_from`, return the `fast` recipe's fraction if `spec` is None or samples candidates, and
    otherwise 0. Without random tokens, the candidates would reveal the masked positions under any recipe.
    """
    if not settings.init_from:
        return RECIPES[settings.recipe].random_token_fraction
    may_sample_candidates = spec is None or spec.samples_candidates
    return RECIPES["fast"].random_token_fraction if may_sample_candidates else 0.0


def _validate_schedule(plan: PretrainPlan, model_key: str) -> None:
    for checkpoint in plan.checkpoints:
        budget = plan.settings.budgets[checkpoint.budget_name]
        if budget.value < (plan.flops_per_step if budget.unit == "flops" else 1):
            raise McbertError(
                f"{model_key}.checkpoints: {budget} is less than one step, which takes "
                f"{plan.flops_per_step:.3g} FLOPs. Raise the budget or lower batch_size."
            )
        if plan.get_checkpoint_step(checkpoint) > plan.step_count:
            raise McbertError(
                f"{model_key}.checkpoints: {budget} exceeds the training length of "
                f"{plan.settings.training_duration}. Remove this budget."
            )
    if plan.warmup_steps >= plan.step_count:
        raise McbertError(
            f"{model_key}.warmup is {plan.warmup_steps} steps, but must be less than the {plan.step_count} "
            "training steps. Lower it, or use a percentage such as 10%."
        )


def _validate_setup(plan: PretrainPlan, model_key: str) -> None:
    setup, spec = plan.setup, plan.objective.spec
    if setup.length > setup.main.positions:
        raise McbertError(
            f"corpus.sequence_length is {setup.length}, but {model_key}.init_from has only "
            f"{setup.main.positions} position embeddings. Lower corpus.sequence_length."
        )
    if spec and spec.requires_segments and setup.main.is_modern:
        raise McbertError(
            f"{model_key}.init_from is {plan.settings.init_from}, which has no segment embeddings, but "
            f"objective {plan.settings.objective} requires segment embeddings. Set objective: roberta."
        )
    for architecture in (setup.main, setup.controller):
        if architecture.is_modern and (head_dim := architecture.width // architecture.heads) % 2:
            raise McbertError(
                f"{model_key}.size: rotary position embeddings need an even head dimension, but a width of "
                f"{architecture.width} with {architecture.heads} heads gives {head_dim}. Change the width."
            )
    non_special_token_count = setup.vocabulary.size - len(setup.vocabulary.special)
    if spec and spec.samples_candidates and setup.candidates > non_special_token_count:
        raise McbertError(
            f"{model_key}.candidates is {setup.candidates}, but the vocabulary has only "
            f"{non_special_token_count} non-special tokens. Lower candidates."
        )
