"""Writes checkpoints and resume states in a background thread, in the order of submission."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from mcbert_ray.checkpoints.conversion import Weights, select_weights_by_prefix
from mcbert_ray.checkpoints.index import Checkpoint
from mcbert_ray.errors import DivergedError
from mcbert_ray.pretrain.checkpoint_writer import build_checkpoint
from mcbert_ray.pretrain.plan import PretrainPlan
from mcbert_ray.pretrain.resume import write_state
from mcbert_ray.pretrain.train_step import PretrainStep
from mcbert_ray.storage.digests import compute_content_digests


def create_diverged_error(plan: PretrainPlan, step: int) -> DivergedError:
    return DivergedError(
        f"{plan.name} diverged: the loss is not finite at step {step}. Earlier checkpoints are kept. "
        f"Set a learning_rate below {plan.peak_learning_rate:g} or precision=bf16, under a new model name"
    )


class AsyncCheckpointer:
    def __init__(self, train_step: PretrainStep) -> None:
        self._train_step, self._plan = train_step, train_step.plan
        self._executor = ThreadPoolExecutor(1)
        self._futures: list[Future[None]] = []
        self.saved_step: int | None = None  # the step of the last resume state whose write has finished

    def has_pending_writes(self) -> bool:
        """Return whether a write is unfinished, or raise the exception of a failed write."""
        while self._futures and self._futures[0].done():
            self._futures.pop(0).result()
        return bool(self._futures)

    def submit_write(self, write_function: Callable[[], None]) -> None:
        self._futures.append(self._executor.submit(write_function))

    def wait_for_writes(self) -> None:
        while self._futures:
            self._futures.pop(0).result()

    def save_state(self, step: int, checkpoints: Sequence[Checkpoint]) -> None:
        """Copy the state dict, and submit the write of `checkpoints` and of the resume state for `step`."""
        self.wait_for_writes()  # so that copies of the state do not accumulate when storage is slow
        state = self._train_step.state_dict()

        def write_files() -> None:
            if not all(tensor.isfinite().all() for tensor in state.values()):
                raise create_diverged_error(self._plan, step)
            for checkpoint in checkpoints:
                self._write_checkpoint(checkpoint, step, select_weights_by_prefix("model.", state))
            if step:
                write_state(self._plan.resume_directory, step, state)
                self.saved_step = step

        self.submit_write(write_files)

    def _write_checkpoint(self, checkpoint: Checkpoint, step: int, weights: Weights) -> None:
        plan, train_step = self._plan, self._train_step
        file_contents, provenance = build_checkpoint(plan, train_step.objective, weights, train_step.dtype)
        for name, content in file_contents.items():
            (checkpoint.directory / name).write_bytes(content)
        settings_record = plan.settings_file.read_record()
        checkpoint.record_file.write_record(
            {
                "flops": plan.get_checkpoint_flops(checkpoint),
                "step": step,
                "settings": settings_record,
                **provenance,
            }
            | {"files": compute_content_digests(file_contents)}
        )
