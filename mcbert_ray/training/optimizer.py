"""The optimizer of pre-training and fine-tuning. Its state is on the device and is updated in place."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from mcbert_ray.ops.adamw import AdamWState, apply_adamw
from mcbert_ray.training.muon import MuonGroup
from mcbert_ray.training.precision import LossScaler


class MuonAdamW:
    """AdamW, and Muon for the matrices in `muon_names`. Weight decay applies only to matrices.

    The model's parameters become views of the optimizer's buffers. Parameters in `low_precision_names`
    become views of a `dtype` copy that each step rewrites, so that the forward pass casts no weight.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_scaler: LossScaler | None = None,
        low_precision_names: Collection[str] = (),
        dtype: torch.dtype = torch.float32,
        muon_names: Collection[str] = (),
        muon_dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        self.parameters = {
            name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad
        }
        self.loss_scaler = loss_scaler
        adamw_names = [name for name in self.parameters if name not in muon_names]
        self._adamw_names = sorted(adamw_names, key=lambda name: name not in low_precision_names)
        weights = [self.parameters[name] for name in self._adamw_names]
        self._adamw_state = AdamWState(weights, len(low_precision_names), dtype)
        self.learning_rate = torch.zeros_like(self._adamw_state.step_count)
        self.master_weights = dict(zip(self._adamw_names, self._adamw_state.master_weights, strict=True))

        names_by_shape = defaultdict(list)
        for name, parameter in self.parameters.items():
            if name in muon_names:
                names_by_shape[parameter.shape].append(name)
        self._muon_groups = [
            (names, MuonGroup([self.parameters[name] for name in names], muon_dtype))
            for names in names_by_shape.values()
        ]
        for names, group in self._muon_groups:
            self.master_weights |= zip(names, group.weights, strict=True)

        weight_copies = dict(zip(self._adamw_names, self._adamw_state.weight_copies, strict=False))
        for name, parameter in self.parameters.items():
            parameter.data = weight_copies.get(name, self.master_weights[name])

    def reset_state(self, weight_decay: float, lr_multipliers: Mapping[str, float] | None = None) -> None:
        """Reset the moments, step count and loss scale, and set `weight_decay`. `master_weights` are kept.

        `lr_multipliers` maps the name of each AdamW parameter to its learning rate multiplier.
        """
        for tensor in (*self._adamw_state.flat_buffers[1:], self._adamw_state.step_count):
            tensor.zero_()
        self._adamw_state.set_hyperparameters(
            [
                (
                    lr_multipliers[name] if lr_multipliers else 1.0,
                    weight_decay * (self.parameters[name].ndim > 1),
                )
                for name in self._adamw_names
            ]
        )
        self._adamw_state.update_copies()
        for _, group in self._muon_groups:
            group.momentum_buffers.zero_()
            group.weight_decay = weight_decay
        if self.loss_scaler:
            self.loss_scaler.reset_state()

    def scale_loss(self, loss: Tensor) -> Tensor:
        return loss * self.loss_scaler.scale if self.loss_scaler else loss

    def get_loss_scale(self) -> float:
        """Return the current loss scale. On a GPU the call synchronizes with the host."""
        return self.loss_scaler.scale.item() if self.loss_scaler else 1.0

    @torch.no_grad()
    def apply_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        """Take one step at `learning_rate` with the scaled loss's `gradients`, unless they overflow."""
        loss_scale = found_inf = None
        if self.loss_scaler:
            loss_scale, found_inf = (
                self.loss_scaler.scale,
                self.loss_scaler.detect_overflow([*gradients.values()]),
            )
        scalars = self.learning_rate, loss_scale, found_inf
        for names, group in self._muon_groups:
            group.apply_update([gradients[name] for name in names], *scalars)
        apply_adamw(self._adamw_state, [gradients.get(name) for name in self._adamw_names], *scalars)
        if self.loss_scaler and found_inf is not None:
            self.loss_scaler.update_scale(found_inf)

    def state_dict(self) -> dict[str, Tensor]:
        """Return views of the state, under `<parameter name>.<key>` with the keys of `torch.optim`."""
        state: dict[str, Tensor] = {}
        for name, exp_avg, exp_avg_sq in zip(
            self._adamw_names, self._adamw_state.exp_avgs, self._adamw_state.exp_avg_sqs, strict=True
        ):
            state |= {f"{name}.exp_avg": exp_avg, f"{name}.exp_avg_sq": exp_avg_sq}
            state[f"{name}.step"] = self._adamw_state.step_count
        for names, group in self._muon_groups:
            state |= zip((f"{name}.momentum" for name in names), group.momentum_buffers, strict=True)
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Copy `state` into the optimizer's buffers. A parameter that never had a gradient may be missing."""
        state_views = self.state_dict()
        for key, tensor in state.items():
            state_views[key].copy_(tensor)
