"""A model with its optimizer, stream and CUDA graphs, which consecutive trials reuse."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mcbert_ray.config.tasks import TaskKind
from mcbert_ray.finetune.collator import BatchCollator
from mcbert_ray.finetune.dataset import FinetuneBatch
from mcbert_ray.finetune.hyperparameters import Hyperparameters
from mcbert_ray.finetune.initial_weights import InitialWeights
from mcbert_ray.finetune.prediction import predict_batch
from mcbert_ray.finetune.task_model import TaskModel
from mcbert_ray.finetune.transformers_model import TransformersTaskModel
from mcbert_ray.ops import IGNORE_INDEX
from mcbert_ray.ops.backend import use_backends
from mcbert_ray.ops.layout import pad_sequences
from mcbert_ray.ops.transfer import move_to_device
from mcbert_ray.tasks.metrics import Array
from mcbert_ray.tasks.tokenized_examples import TokenizedExamples
from mcbert_ray.training.acceleration import Acceleration
from mcbert_ray.training.compilation import run_dynamic_block
from mcbert_ray.training.cuda_graph import CudaGraphRunner
from mcbert_ray.training.optimizer import MuonAdamW
from mcbert_ray.training.precision import LossScaler
from mcbert_ray.training.streams import StreamContext

INITIAL_LOSS_SCALE = 2.0**12
MIN_LOSS_SCALE = 1.0  # an overflow in the forward pass also halves the scale, until every gradient is zero


class FinetuneStep:
    """Trains one model. Methods enqueue work on `context`'s stream, and do not wait for the GPU."""

    def __init__(
        self,
        build_model: Callable[[], TaskModel | TransformersTaskModel],
        dtype: torch.dtype,
        acceleration: Acceleration,
        context: StreamContext,
    ) -> None:
        self.acceleration, self.context = acceleration, context
        # The most recent trial's initial weights. This reference keeps the tensors on the device.
        self.initial_weights: InitialWeights | None = None
        device, is_packed = context.device, acceleration.backends["attention"] == "triton"
        with self._use_stream_and_backends():
            self.model, low_precision_names = build_model().to(device), []
            if isinstance(self.model, TaskModel):
                self.model.encoder.dtype = dtype
                low_precision_names = [] if dtype == torch.float32 else _list_encoder_matrices(self.model)
                if acceleration.uses_compile and is_packed:
                    self.model.encoder.run_block = run_dynamic_block
            scaler = (
                LossScaler(device, INITIAL_LOSS_SCALE, MIN_LOSS_SCALE) if dtype == torch.float16 else None
            )
            self.optimizer = MuonAdamW(self.model, scaler, low_precision_names, dtype)
        self.depths_from_head = get_depths_from_head(list(self.optimizer.parameters))
        is_transformers = isinstance(self.model, TransformersTaskModel)
        self.collator = BatchCollator.from_device(
            device, is_transformers, is_packed, acceleration.uses_cuda_graphs
        )
        self.graph_runner = CudaGraphRunner(device, context.stream)
        self._captured_decays: tuple[float, float] | None = None

    def reset_state(self, initial_weights: InitialWeights | None, hyperparameters: Hyperparameters) -> None:
        """Reset the optimizer and, if there are `initial_weights`, load the weights and sample a new head."""
        self.initial_weights = initial_weights
        decays = (hyperparameters.weight_decay, hyperparameters.layer_decay)
        if decays != self._captured_decays and self.acceleration.backends["adamw"] == "reference":
            self.graph_runner.clear_graphs()  # the graphs capture the decays as constants
        self._captured_decays = decays
        weights = initial_weights.move_weights(self.context.device) if initial_weights else None
        with self._use_stream_and_backends():
            if weights and isinstance(self.model, TaskModel):
                torch.manual_seed(hyperparameters.seed)
                self.model.initialize_weights(weights, self.optimizer.master_weights)
            lr_multipliers = {
                name: hyperparameters.layer_decay**depth for name, depth in self.depths_from_head.items()
            }
            self.optimizer.reset_state(hyperparameters.weight_decay, lr_multipliers)

    def train_batch(self, batch: FinetuneBatch, learning_rate: float) -> None:
        """Take one optimizer step at `learning_rate` on a `batch` of CPU tensors."""
        with self._use_stream_and_backends():
            self.optimizer.learning_rate.fill_(learning_rate)
            if self.acceleration.uses_cuda_graphs:
                self.graph_runner.run_function(self._run_step, batch)
            else:
                self._run_step(move_to_device(batch, self.context.device))

    def predict_batch(self, examples: TokenizedExamples, indices: Array) -> Tensor:
        """Return the CPU outputs of `examples` at `indices`, valid once `context` has no pending events."""
        with self._use_stream_and_backends():
            return predict_batch(self.model, self.collator, examples, indices).to("cpu", non_blocking=True)

    def _run_step(self, batch: FinetuneBatch) -> None:
        model = self.model.train()
        loss = self.optimizer.scale_loss(compute_task_loss(model.kind, model(batch.tokens), batch))
        parameters = self.optimizer.parameters
        gradients = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
        self.optimizer.apply_gradients(dict(zip(parameters, gradients, strict=True)))

    @contextmanager
    def _use_stream_and_backends(self) -> Iterator[None]:
        with self.context.activate_stream_and_rng(), use_backends(self.acceleration.backends):
            yield


def compute_task_loss(kind: TaskKind, logits: Tensor, batch: FinetuneBatch) -> Tensor:
    """Return the mean loss of `logits`, which are per example or, for tagging and qa, per token."""
    if kind == "regression":
        return F.mse_loss(logits[:, 0], batch.targets)
    if kind == "qa":
        padded_logits, attention_mask = pad_sequences(
            logits, batch.tokens.first_token_indices, batch.tokens.layout, batch.max_length
        )
        return F.cross_entropy(
            padded_logits.masked_fill(~attention_mask[..., None], -torch.inf), batch.targets
        )
    target_count = (batch.targets != IGNORE_INDEX).sum().clamp(min=1)
    return F.cross_entropy(logits, batch.targets, ignore_index=IGNORE_INDEX, reduction="sum") / target_count


def get_depths_from_head(parameter_names: Sequence[str]) -> dict[str, int]:
    """Return the depth from the head of each of `parameter_names`, for layer-wise learning rate decay."""
    layer_indices = {
        name: int(match[1]) for name in parameter_names if (match := re.search(r"\.(\d+)\.", name))
    }
    layer_count = 1 + max(layer_indices.values(), default=0)
    head_names = {
        name for name in parameter_names if re.search(r"pooler|head|classifier|qa_outputs|final", name)
    }
    return {
        name: layer_count - layer_indices.get(name, layer_count if name in head_names else -1)
        for name in parameter_names
    }


def _list_encoder_matrices(model: TaskModel) -> list[str]:
    """Return the names of `model`'s encoder linear weights, the only parameters stored in 16 bits."""
    modules = model.encoder.named_modules(prefix="encoder")
    return [f"{name}.weight" for name, module in modules if isinstance(module, nn.Linear)]
