"""The pre-training loop that each worker runs. It does not depend on Ray."""

import time
from collections.abc import Sequence
from typing import NoReturn

import torch

from mcbert_ray.checkpoints.conversion import read_checkpoint
from mcbert_ray.checkpoints.index import Checkpoint
from mcbert_ray.corpus.manifest import Manifest
from mcbert_ray.pretrain import resume
from mcbert_ray.pretrain.callback import TrainerCallback, TrainerControl
from mcbert_ray.pretrain.checkpointer import AsyncCheckpointer, create_diverged_error
from mcbert_ray.pretrain.data_loader import BatchPrefetcher, build_validation_batch, iter_training_batches
from mcbert_ray.pretrain.health import CollapsedError, HealthCheck
from mcbert_ray.pretrain.metrics import MetricAccumulator
from mcbert_ray.pretrain.metrics_logger import MetricsLogger
from mcbert_ray.pretrain.plan import PretrainPlan
from mcbert_ray.pretrain.sampler import DistributedRowSampler, count_tokens, get_batch_indices
from mcbert_ray.pretrain.train_step import PretrainStep
from mcbert_ray.pretrain.utilization import measure_gpu_utilization
from mcbert_ray.training.compile_cache import CompileCache
from mcbert_ray.training.distributed import DistributedContext

SYNC_INTERVAL_SECONDS = 1.0
HISTORY_WRITE_INTERVAL_SECONDS = 60
MAX_NONFINITE_STEPS = 20  # consecutive steps only
MIN_LOSS_SCALE = 2**-10  # gradients that overflow at this scale overflow at any scale


def train_replica(
    plan: PretrainPlan,
    device: torch.device,
    callback: TrainerCallback,
    compile_cache: CompileCache | None = None,
) -> None:
    """Train or resume until every checkpoint of `plan` is complete or `callback` requests a stop."""
    context = DistributedContext(device)
    if compile_cache:
        compile_cache.restore_kernels(torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu")
    while checkpoints := _select_next_checkpoints(plan, context):
        if not Trainer(plan, checkpoints, context, callback, compile_cache).fit():
            return


def _select_next_checkpoints(plan: PretrainPlan, context: DistributedContext) -> list[Checkpoint]:
    """Return the missing checkpoints before the newest resume state, or else all missing checkpoints."""
    completion_flags = context.broadcast_from_rank_zero(
        *(context.is_main_process and checkpoint.is_complete() for checkpoint in plan.checkpoints)
    )
    [newest_step] = context.broadcast_from_rank_zero(
        max(resume.list_state_files(plan.resume_directory), default=0) if context.is_main_process else 0
    )
    missing_checkpoints = [
        checkpoint
        for checkpoint, is_complete in zip(plan.checkpoints, completion_flags, strict=True)
        if not is_complete
    ]
    return [
        checkpoint for checkpoint in missing_checkpoints if plan.get_checkpoint_step(checkpoint) < newest_step
    ] or missing_checkpoints


class Trainer:
    """Trains from the newest resume state that precedes all of `checkpoints` to the last checkpoint.

    The constructor and `fit` are collectives: all ranks must call them. `step` counts finished updates.
    """

    def __init__(
        self,
        plan: PretrainPlan,
        checkpoints: Sequence[Checkpoint],
        context: DistributedContext,
        callback: TrainerCallback,
        compile_cache: CompileCache | None = None,
    ) -> None:
        self._plan, self._context, self._callback = plan, context, callback
        self._compile_cache = compile_cache
        self._checkpoints_by_step: dict[int, list[Checkpoint]] = {}
        for checkpoint in checkpoints:
            self._checkpoints_by_step.setdefault(plan.get_checkpoint_step(checkpoint), []).append(checkpoint)

        self._train_step = PretrainStep(plan, context)
        self._accumulator = MetricAccumulator(context)
        self._checkpointer = AsyncCheckpointer(self._train_step)
        is_cuda = context.device.type == "cuda"
        device_count = context.world_size * (1 if is_cuda else torch.get_num_threads())
        self._logger = MetricsLogger(plan, "GPU" if is_cuda else "CPU", device_count)
        self._logger.warnings += [
            f"{plan.name}: {warning}" for warning in self._train_step.acceleration.warnings
        ]

        corpus_directory, batch_size = plan.layout.corpus_directory, plan.settings.batch_size
        manifest = Manifest.from_directory(corpus_directory)
        self._token_counts = torch.from_numpy(
            count_tokens(corpus_directory, manifest, plan.setup.main.vocab_size)
        )
        self._start_step, self._end_step = self._restore_state(), max(self._checkpoints_by_step)
        self._logger.start_timer(self._start_step)

        batch_indices = get_batch_indices(context.rank, context.world_size, batch_size)
        sampler = DistributedRowSampler(corpus_directory, manifest, plan.seed, batch_size, batch_indices)
        objective, steps = self._train_step.objective, range(self._start_step, self._end_step)
        windows = callback.read_windows(sampler, sampler.get_window_indices(steps))
        self._batch_prefetcher = BatchPrefetcher(iter_training_batches(objective, sampler, steps, windows))
        self._validation_batch = build_validation_batch(
            objective, sampler, plan.validation_row_count, context
        )
        self._health_check = HealthCheck(
            self._compute_unigram_loss(),
            objective.detection_loss_name,
            plan.warmup_steps,
            plan.validation_interval,
        )

        self._next_sync_step = self._start_step + 1
        self._last_save_time = self._last_history_write_time = time.monotonic()

    def fit(self) -> bool:
        """Train to the last checkpoint and return True, or return False after a requested stop."""
        try:
            for step in range(self._start_step, self._end_step + 1):
                if self._run_step(step).should_stop:
                    return False
        finally:
            self._batch_prefetcher.close()
            self._checkpointer.wait_for_writes()
        return True

    def _run_step(self, step: int) -> TrainerControl:
        """Apply the update that ends at `step`, except at the start step, then validate and save if due.

        Return the save and stop decisions of this step.
        """
        is_checkpoint_step, has_update = step in self._checkpoints_by_step, step > self._start_step
        should_validate = is_checkpoint_step or step % self._plan.validation_interval == 0
        control = TrainerControl()
        if has_update:
            self._train_step.train_batch(next(self._batch_prefetcher), step - 1, self._accumulator)
            if step == self._next_sync_step or should_validate:
                self._log_training(step)
                control = self._synchronize_control(step)
        if should_validate:
            self._run_validation(step)
        has_collapsed = self._has_collapsed(step)
        if self._context.is_main_process:
            status = self._logger.get_status(step, self._checkpointer.saved_step)
            self._callback.on_step_end(status, should_flush=should_validate or control.should_stop)
            # A rerun resumes at the step of the collapse, so it stops again without training.
            should_save = is_checkpoint_step or control.should_save or (has_collapsed and has_update)
            self._submit_writes(step, TrainerControl(should_save, control.should_stop))
        if has_collapsed:
            self._raise_collapsed_error(step)
        return control

    def _restore_state(self) -> int:
        """Load the newest usable resume state, or else initialize the weights. Return the state's step."""
        directory, max_step = self._plan.resume_directory, min(self._checkpoints_by_step)
        step, state = (
            resume.read_newest_state(directory, max_step, self._logger.warnings.append)
            if self._context.is_main_process
            else (0, {})
        )
        [step] = self._context.broadcast_from_rank_zero(step)
        if step:
            self._train_step.load_state_dict(
                state or resume.read_state(resume.list_state_files(directory)[step])
            )
        else:
            self._initialize_weights()
        return step

    def _initialize_weights(self) -> None:
        if self._plan.settings.init_from:
            with self._plan.initial_model_directory.as_directory() as directory:
                self._train_step.load_pretrained_weights(read_checkpoint(directory)[1])
        self._train_step.objective.initialize_from_corpus(self._token_counts.clone())

    def _compute_unigram_loss(self) -> float:
        """Return the loss of the corpus's unigram distribution on all ranks' masked validation tokens."""
        token_counts = self._token_counts.double().masked_fill(self._train_step.objective.is_special.cpu(), 0)
        # Witten-Bell smoothing, for tokens with a count of 0.
        token_counts += token_counts.count_nonzero() / len(token_counts)
        token_losses = -(token_counts / token_counts.sum()).log()[
            self._validation_batch.ids[self._validation_batch.chosen]
        ]
        local_sums = torch.tensor([token_losses.sum().item(), len(token_losses)], device=self._context.device)
        loss_sum, token_count = self._context.all_reduce_sum(local_sums).tolist()
        return float(loss_sum / max(token_count, 1))

    def _log_training(self, step: int) -> None:
        """Log the metrics since the last sync step, and raise on divergence. Synchronizes with the GPU."""
        train_step, logger, context = self._train_step, self._logger, self._context
        metric_sums, loss_scale = self._accumulator.collect_sums(), train_step.optimizer.get_loss_scale()
        logger.record_steps(step, metric_sums.nonfinite_count, self._batch_prefetcher.wait_seconds)
        if logger.nonfinite_step_count >= MAX_NONFINITE_STEPS or loss_scale < MIN_LOSS_SCALE:
            raise create_diverged_error(self._plan, step)
        if logger.nonfinite_step_count:
            return
        metrics = train_step.objective.compute_metrics(metric_sums.sums, metric_sums.counts)
        metrics |= {"loss_scale": loss_scale, "workers": context.world_size}
        if context.device.type == "cuda":
            rows_per_second = logger.steps_per_second * self._plan.settings.batch_size / context.world_size
            flops_per_second = rows_per_second * train_step.row_flops
            metrics |= measure_gpu_utilization(context.device, train_step.dtype, flops_per_second)
        logger.log_train_metrics(step, metrics, train_step.acceleration.format_summary())

    def _synchronize_control(self, step: int) -> TrainerControl:
        """Return rank 0's save and stop decisions at `step`, and broadcast the next sync step."""
        requested_control = self._callback.get_control()
        save_interval_elapsed = (
            time.monotonic() - self._last_save_time > 60 * self._plan.settings.save_every_minutes
        )
        is_save_due = (
            requested_control.should_save
            or requested_control.should_stop
            or (save_interval_elapsed and not self._checkpointer.has_pending_writes())
        )
        should_save, should_stop, self._next_sync_step = self._context.broadcast_from_rank_zero(
            is_save_due and not self._logger.nonfinite_step_count,
            requested_control.should_stop,
            step + max(1, round(SYNC_INTERVAL_SECONDS * self._logger.steps_per_second)),
        )
        return TrainerControl(bool(should_save), bool(should_stop))

    def _run_validation(self, step: int) -> None:
        metrics = self._train_step.evaluate_batch(self._validation_batch, step)
        if step in self._checkpoints_by_step and not metrics:
            raise create_diverged_error(self._plan, step)
        self._logger.log_validation_metrics(step, metrics, self._health_check)

    def _has_collapsed(self, step: int) -> bool:
        """Return whether rank 0 detects a collapse at `step`. Only regular validation steps are checked."""
        if step % self._plan.validation_interval or step == self._end_step:
            return False
        should_stop = self._health_check.should_stop(self._logger.history.points_by_split["validation"], step)
        return any(self._context.broadcast_from_rank_zero(should_stop))

    def _submit_writes(self, step: int, control: TrainerControl) -> None:
        """Write the metric history, the state and the compile cache in the background, each if due."""
        history_age_seconds = time.monotonic() - self._last_history_write_time
        if control.should_save or control.should_stop or history_age_seconds > HISTORY_WRITE_INTERVAL_SECONDS:
            self._checkpointer.submit_write(self._logger.history.prepare_write())
            self._last_history_write_time = time.monotonic()
        if control.should_save:
            self._checkpointer.save_state(step, self._checkpoints_by_step.get(step, ()))
            self._last_save_time = time.monotonic()
        if self._compile_cache and (control.should_save or step == self._start_step + 1):
            self._checkpointer.submit_write(self._compile_cache.save_kernels)

    def _raise_collapsed_error(self, step: int) -> NoReturn:
        plan = self._plan
        self._checkpointer.wait_for_writes()
        self._context.broadcast_from_rank_zero(step)  # a barrier: an exception terminates all ranks
        raise CollapsedError(
            f"{plan.name} collapsed and was stopped at step {step:,} of {plan.last_step:,}: "
            f"{self._logger.diagnosis.reason}. Earlier checkpoints are kept. Set a learning_rate below "
            f"{plan.peak_learning_rate:g} or a longer warmup, under a new model name"
        )
