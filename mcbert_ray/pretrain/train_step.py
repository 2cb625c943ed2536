"""A model, its optimizer, and one training step. A step never synchronizes with the GPU."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from mcbert_ray.checkpoints.conversion import Weights, select_weights_by_prefix
from mcbert_ray.model.blocks import TransformerLayer
from mcbert_ray.model.encoder import EncoderBackbone
from mcbert_ray.objectives.base import Objective
from mcbert_ray.objectives.batch import PretrainBatch
from mcbert_ray.ops.backend import use_backends
from mcbert_ray.ops.verification import OPERATIONS
from mcbert_ray.pretrain.metrics import MetricAccumulator
from mcbert_ray.pretrain.micro_batch import select_micro_batch_size
from mcbert_ray.pretrain.plan import PretrainPlan
from mcbert_ray.pretrain.utilization import count_row_flops
from mcbert_ray.training.acceleration import select_acceleration
from mcbert_ray.training.compilation import compile_function, run_static_block
from mcbert_ray.training.cuda_graph import CudaGraphRunner
from mcbert_ray.training.distributed import DistributedContext
from mcbert_ray.training.optimizer import MuonAdamW
from mcbert_ray.training.precision import LossScaler, has_bf16, select_dtype

INITIAL_LOSS_SCALE = 2.0**16
# Above about this many FLOPs per step, an H100's kernel time exceeds the host's kernel launch time.
MAX_GRAPH_FLOPS = 3e13
MAX_GRAPH_MEMORY_FRACTION = 0.4  # a graph retains its memory pool, so validation needs a second pool

type LossSums = tuple[dict[str, Tensor], dict[str, Tensor]]  # the objective's sums and counts


class PretrainStep:
    def __init__(
        self, plan: PretrainPlan, context: DistributedContext, use_cuda_graphs: bool | None = None
    ) -> None:
        """If `use_cuda_graphs` is None, the step is captured as a CUDA graph only if it is launch-bound."""
        self.plan, self.context, device = plan, context, context.device
        self.dtype = select_dtype(plan.settings.precision, device)
        torch.manual_seed(plan.seed)
        self.objective: Objective = plan.objective.load_class()(plan.setup).to(device)
        self._backbones = [
            module for module in self.objective.modules() if isinstance(module, EncoderBackbone)
        ]
        for backbone in self._backbones:
            backbone.dtype = self.dtype
        self.optimizer = MuonAdamW(
            self.objective,
            LossScaler(device, INITIAL_LOSS_SCALE) if self.dtype == torch.float16 else None,
            muon_names=_list_block_matrices(self.objective) if plan.recipe.uses_muon else (),
            muon_dtype=torch.bfloat16 if has_bf16(device) else torch.float32,
        )
        self.optimizer.reset_state(plan.settings.weight_decay)
        self.acceleration = select_acceleration(
            [backbone.architecture for backbone in self._backbones],
            OPERATIONS if plan.last_step else (),
            self.dtype,
            device,
            use_compile=device.type == "cuda" if plan.settings.compile is None else plan.settings.compile,
            use_cuda_graphs=self._should_use_cuda_graphs() if use_cuda_graphs is None else use_cuda_graphs,
        )
        self.micro_batch_size = plan.settings.micro_batch_size or 0
        self.row_flops = 0  # the FLOPs executed per row; 0 on a CPU
        self._model: nn.Module | None = None
        self._graph_runner: CudaGraphRunner | None = None

    def train_batch(self, batch: PretrainBatch, step: int, accumulator: MetricAccumulator) -> None:
        """Apply the update that follows `step` updates. `batch` is this worker's rows, on the CPU."""
        self.objective.set_step(step, self.plan.step_count)
        self.optimizer.learning_rate.fill_(self.plan.get_learning_rate(step))
        with use_backends(self.acceleration.backends):
            if self._model is None:
                self._prepare_model(batch.to(self.context.device))
            seed_sequence = np.random.SeedSequence([self.plan.seed, step, self.context.rank])
            torch.manual_seed(int(seed_sequence.generate_state(1)[0]))
            if self._graph_runner:
                accumulator.add_batch(
                    *self._graph_runner.run_function(self._run_step, batch, key=self.objective.graph_key)
                )
            else:
                accumulator.add_batch(*self._run_step(batch.to(self.context.device)))

    @torch.no_grad()
    def evaluate_batch(self, batch: PretrainBatch, step: int) -> dict[str, float]:
        """Return the metrics of all ranks' nonempty `batch` at `step`, or {} if a loss is not finite."""
        accumulator = MetricAccumulator(self.context)
        # Sharper samples than in training would favor an untrained main encoder.
        self.objective.set_step(step, self.plan.step_count)
        self.objective.eval()
        is_compiled = self.acceleration.uses_compile
        stance = torch.compiler.set_stance("force_eager") if is_compiled else contextlib.nullcontext()
        with stance, use_backends(self.acceleration.backends):
            for micro_batch in batch.split_rows(self.micro_batch_size or 8):
                micro_batch = micro_batch.to(self.context.device)
                accumulator.add_batch(self.objective(micro_batch), self.objective.counts(micro_batch))
        self.objective.train()
        metric_sums = accumulator.collect_sums()
        return (
            self.objective.compute_metrics(metric_sums.sums, metric_sums.counts)
            if not metric_sums.nonfinite_count
            else {}
        )

    def state_dict(self) -> Weights:
        """Return a CPU copy of the model's, the optimizer's and the loss scaler's state."""
        scaler = self.optimizer.loss_scaler
        components = {"model": self.objective, "optimizer": self.optimizer} | (
            {"scaler": scaler} if scaler else {}
        )
        return {
            f"{prefix}.{name}": tensor.detach().to("cpu", copy=True)
            for prefix, component in components.items()
            for name, tensor in component.state_dict().items()  # type: ignore[attr-defined]
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        weights = select_weights_by_prefix("model.", state)
        prior = self.objective.state_dict().get("prior")
        if prior is not None and not weights.setdefault("prior", torch.zeros_like(prior)).any():
            # Format 1 gave an `init_from` model no prior, and a resumed run must keep its original objective.
            self.objective.setup = replace(self.objective.setup, random_token_fraction=0.0)
        self.objective.load_state_dict(weights)
        self.optimizer.load_state_dict(select_weights_by_prefix("optimizer.", state))
        if self.optimizer.loss_scaler and (scaler_state := select_weights_by_prefix("scaler.", state)):
            self.optimizer.loss_scaler.load_state_dict(scaler_state)

    def load_pretrained_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Load the encoder in `weights`, and the heads in `weights` that the objective also has."""
        state = self.objective.state_dict()
        pretrained_state = {name: weights[name].expand_as(state[name]) for name in state if name in weights}
        if "encoder.segments.weight" in state and "encoder.segments.weight" not in weights:
            pretrained_state["encoder.segments.weight"] = torch.zeros_like(state["encoder.segments.weight"])
        self.objective.load_state_dict(state | pretrained_state)

    def _should_use_cuda_graphs(self) -> bool:
        """Return whether to use a CUDA graph by default.

        A user's objective is excluded, since it may depend on Python state that a graph would freeze.
        """
        is_capturable = self.context.device.type == "cuda" and self.plan.objective.code is None
        is_requested = self.plan.settings.compile is not False and self.plan.flops_per_step < MAX_GRAPH_FLOPS
        return is_capturable and is_requested and self.context.world_size == 1

    def _run_step(self, batch: PretrainBatch) -> LossSums:
        loss_sums = self._accumulate_gradients(batch)
        parameters = self.optimizer.parameters.items()
        # The gradients are already reduced, so all workers skip the same steps.
        self.optimizer.apply_gradients(
            {name: weight.grad for name, weight in parameters if weight.grad is not None}
        )
        self.objective.zero_grad()
        return loss_sums

    def _accumulate_gradients(self, batch: PretrainBatch) -> LossSums:
        """Add the gradient of the global batch's loss, and return this worker's sums and counts."""
        model, loss_weights, counts = self._model, self.objective.weights, self.objective.counts(batch)
        assert model is not None
        global_counts = self.context.all_reduce_sum(torch.stack([counts[name] for name in loss_weights]))
        # DDP averages the gradients over the workers, but the loss needs their sum.
        loss_factors = {
            name: loss_weights[name] * self.context.world_size / term_count
            for name, term_count in zip(loss_weights, global_counts.clamp(min=1), strict=True)
        }
        batch_sums: dict[str, Tensor] = {}
        micro_batches = batch.split_rows(self.micro_batch_size)
        for micro_batch in micro_batches:
            skips_sync = isinstance(model, DistributedDataParallel) and micro_batch is not micro_batches[-1]
            with model.no_sync() if skips_sync else contextlib.nullcontext():  # type: ignore[operator]
                sums = model(micro_batch)
                loss = torch.stack([sums[name] * loss_factors[name] for name in loss_weights]).sum()
                self.optimizer.scale_loss(loss).backward()
            batch_sums = {
                name: micro_batch_sum.detach() + batch_sums.get(name, 0)
                for name, micro_batch_sum in sums.items()
            }
        return batch_sums, counts

    def _prepare_model(self, batch: PretrainBatch) -> None:
        if batch.ids.is_cuda:
            self.row_flops = count_row_flops(self.objective, batch)
        self.micro_batch_size = self.micro_batch_size or select_micro_batch_size(self.objective, batch)
        if self.acceleration.uses_compile:
            self._compile_objective()
        self._model = self.objective
        if self.context.world_size > 1:
            self._model = DistributedDataParallel(
                self.objective, gradient_as_bucket_view=True, init_sync=False
            )
            if self.plan.settings.reduce_in_16_bits:
                self._model.register_comm_hook(self.dtype, _reduce_in_16_bits)
        if self.context.world_size > 1 or self.acceleration.uses_cuda_graphs:
            # DDP rebuilds its buckets after one pass, which would change a resumed run's rounding.
            # The pass also measures the memory that a graph would retain.
            self._accumulate_gradients(batch.split_rows(self.micro_batch_size)[0])
            self.objective.zero_grad()
        if self.acceleration.uses_cuda_graphs:
            self._enable_cuda_graphs()

    def _enable_cuda_graphs(self) -> None:
        device, stream = self.context.device, None
        if device.type == "cuda":
            memory_fraction = torch.cuda.get_per_process_memory_fraction(device)
            total_bytes = torch.cuda.mem_get_info(device)[1] * memory_fraction
            if torch.cuda.max_memory_allocated(device) > MAX_GRAPH_MEMORY_FRACTION * total_bytes:
                self.acceleration = replace(self.acceleration, uses_cuda_graphs=False)
                return
            torch.cuda.empty_cache()  # the capture stream cannot reuse this stream's cached memory
            stream = torch.cuda.Stream(device)
        self._graph_runner = CudaGraphRunner(device, stream)

    def _compile_objective(self) -> None:
        for backbone in self._backbones:
            backbone.run_block = run_static_block
        compile_targets = [(backbone, "combine_embeddings") for backbone in self._backbones]
        for module, name in (
            *compile_targets,
            *((self.objective, name) for name in self.objective.compile_targets),
        ):
            setattr(module, name, compile_function(getattr(module, name)))


def _list_block_matrices(model: nn.Module) -> list[str]:
    blocks = [
        (name, module) for name, module in model.named_modules() if isinstance(module, TransformerLayer)
    ]
    return [
        name for prefix, block in blocks for name, weight in block.named_parameters(prefix) if weight.ndim > 1
    ]


def _reduce_in_16_bits(dtype: torch.dtype, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    """Return the future of an all-reduce of `bucket`, in fp16 if `dtype` is fp16 and otherwise in bf16.

    Gradients stay in fp16's range only with a loss scale. This wrapper exists because DDP rejects a hook
    named `bf16_compress_hook` on a CPU.
    """
    hook = default_hooks.fp16_compress_hook if dtype == torch.float16 else default_hooks.bf16_compress_hook
    return hook(dist.group.WORLD, bucket)  # type: ignore[arg-type]
