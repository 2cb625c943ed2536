import copy

import pytest
import torch
from torch import nn

from mcbert_ray.ops.backend import use_backends
from mcbert_ray.training import precision
from mcbert_ray.training.optimizer import MuonAdamW
from mcbert_ray.training.precision import LossScaler
from tests.devices import DEVICE, requires_triton

pytestmark = pytest.mark.gpu
ADAMW_BACKENDS = ["reference", pytest.param("triton", marks=requires_triton)]


def build_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(30, 70), nn.Linear(70, 30), nn.Linear(30, 70)).to(DEVICE)


@pytest.mark.parametrize("backend", ADAMW_BACKENDS)
def test_adamw_with_loss_scale_matches_torch_when_gradients_overflow(backend, monkeypatch):
    monkeypatch.setattr(precision, "GROWTH_INTERVAL", 3)
    model, reference_model = build_model(), build_model()
    optimizer = MuonAdamW(model, LossScaler(DEVICE, 2.0**8), ["0.weight", "2.weight"], torch.float16)
    optimizer.reset_state(weight_decay=0.1)
    optimizer.learning_rate.fill_(0.01)
    parameter_groups = [
        {"params": [parameter], "weight_decay": 0.1 * (parameter.ndim > 1)}
        for parameter in reference_model.parameters()
    ]
    torch_optimizer = torch.optim.AdamW(parameter_groups, 0.01, betas=(0.9, 0.98), eps=1e-6)
    torch_scaler = torch.amp.GradScaler(DEVICE.type, init_scale=2.0**8, growth_interval=3)
    torch_scaler.scale(torch.ones((), device=DEVICE))
    overflows_by_step = {1: ("0.weight", torch.inf), 6: ("1.bias", torch.nan), 7: ("2.weight", torch.nan)}
    for step_index in range(12):
        gradients = {name: torch.randn_like(parameter) for name, parameter in model.named_parameters()}
        if overflow := overflows_by_step.get(step_index):
            gradients[overflow[0]][-1] = overflow[1]
        for name, parameter in reference_model.named_parameters():
            parameter.grad = gradients[name].to(torch.float32, copy=True)
        with use_backends({"adamw": backend}):
            optimizer.apply_gradients(gradients)
        torch_scaler.step(torch_optimizer)
        torch_scaler.update()
        assert optimizer.get_loss_scale() == torch_scaler.get_scale()
    torch.testing.assert_close(optimizer.master_weights, dict(reference_model.state_dict()))
    assert torch.equal(model[0].weight, optimizer.master_weights["0.weight"].half())
    assert model[1].weight.data_ptr() == optimizer.master_weights["1.weight"].data_ptr()


def test_loss_scale_after_repeated_overflows_is_clamped_to_min_scale():
    scaler = LossScaler(DEVICE, 2.0**12, min_scale=1.0)
    for _ in range(200):
        scaler.update_scale(torch.ones((), device=DEVICE))
    assert scaler.scale == 1


def test_muon_updates_match_torch_optim_muon():
    model, matrix_names = build_model(), ["0.weight", "1.weight", "2.weight"]
    reference_model, initial_weights = build_model(), copy.deepcopy(model.state_dict())
    optimizer = MuonAdamW(model, muon_names=matrix_names)
    optimizer.reset_state(weight_decay=0.1)
    optimizer.learning_rate.fill_(1e-3)
    matrices = [reference_model.get_parameter(name) for name in matrix_names]
    torch_optimizer = torch.optim.Muon(matrices, 1e-3, 0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for matrix in matrices:
            matrix.grad = torch.randn_like(matrix)
        optimizer.apply_gradients(
            {name: reference_model.get_parameter(name).grad.clone() for name in matrix_names}
        )
        torch_optimizer.step()
    for name, matrix in zip(matrix_names, matrices, strict=True):
        assert (model.get_parameter(name) - matrix).norm() < 0.03 * (matrix - initial_weights[name]).norm()
    assert torch.equal(model[0].bias, initial_weights["0.bias"])  # the bias had no gradient
