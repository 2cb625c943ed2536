"""The dtype that activations are computed in, and fp16's dynamic loss scale."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from mcbert_ray.config.base import Precision

DTYPES_BY_PRECISION = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
GROWTH_INTERVAL = 2000  # the consecutive steps without an overflow after which the loss scale grows
GROWTH_FACTOR, BACKOFF_FACTOR = 2.0, 0.5


def select_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """Return the compute dtype for `precision` on `device`.

    `auto` is fp16 on a GPU, bf16 on a CPU with native bf16, and otherwise fp32: bf16 emulation is slow.
    """
    if precision != "auto":
        return DTYPES_BY_PRECISION[precision]
    if device.type == "cuda":
        return torch.float16
    return torch.bfloat16 if has_bf16(device) else torch.float32


def has_bf16(device: torch.device) -> bool:
    """Return whether `device` supports bf16 without emulation."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_tile"))


class LossScaler:
    """The algorithm of `torch.amp.GradScaler`, for gradients that are in 16 bits or not stored in `.grad`."""

    def __init__(self, device: torch.device, initial_scale: float, min_scale: float = 0.0) -> None:
        self._initial_scale, self._min_scale = initial_scale, min_scale
        self.scale = torch.full((), initial_scale, device=device)
        self._finite_step_count = torch.zeros((), device=device)

    def reset_state(self) -> None:
        self.scale.fill_(self._initial_scale)
        self._finite_step_count.zero_()

    def detect_overflow(self, gradients: Sequence[Tensor]) -> Tensor:
        """Return an fp32 scalar: 1 if any element of `gradients` is not finite, else 0."""
        gradients_by_dtype = (
            [gradient for gradient in gradients if gradient.dtype == dtype]
            for dtype in DTYPES_BY_PRECISION.values()
        )
        max_norms = [
            nn.utils.get_total_norm(group, math.inf).float() for group in gradients_by_dtype if group
        ]
        return (~torch.stack(max_norms).isfinite().all()).float()

    def update_scale(self, found_inf: Tensor) -> None:
        self._finite_step_count.add_(1).mul_(1 - found_inf).remainder_(GROWTH_INTERVAL)
        growth_factor = torch.where(self._finite_step_count == 0, GROWTH_FACTOR, 1.0)
        self.scale.mul_(torch.where(found_inf > 0, BACKOFF_FACTOR, growth_factor)).clamp_(min=self._min_scale)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state under `GradScaler`'s keys."""
        return {
            "scale": self.scale.double(),
            "growth_factor": torch.tensor(GROWTH_FACTOR, dtype=torch.float64),
            "backoff_factor": torch.tensor(BACKOFF_FACTOR, dtype=torch.float64),
            "growth_interval": torch.tensor(GROWTH_INTERVAL),
            "_growth_tracker": self._finite_step_count.long(),
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.scale.copy_(state["scale"])
        self._finite_step_count.copy_(state["_growth_tracker"])
