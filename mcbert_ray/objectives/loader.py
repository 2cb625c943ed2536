"""Resolves a built-in objective's name, or a user's file, to its class and its FLOP function."""

import pkgutil
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from mcbert_ray.config.objectives import OBJECTIVE_SPECS, ObjectiveSpec
from mcbert_ray.errors import McbertError, get_first_line
from mcbert_ray.model.architecture import Architecture
from mcbert_ray.objectives.setup import Setup

if TYPE_CHECKING:
    from mcbert_ray.objectives.base import Objective


@dataclass(frozen=True)
class ObjectiveSource:
    """Holds a user's file as text in `code`, so that workers on other nodes need no copy of the file."""

    name: str
    code: str | None = None

    @classmethod
    def from_name(cls, name: str) -> "ObjectiveSource":
        """Return the source of the built-in objective `name`, or of the Python file at the path `name`."""
        return cls(name, None if name in OBJECTIVE_SPECS else Path(name).read_text("utf-8-sig"))

    @property
    def spec(self) -> ObjectiveSpec | None:
        """The built-in objective's specification, or None for a user's file."""
        return OBJECTIVE_SPECS.get(self.name)

    def count_flops_per_token(self, setup: Setup) -> float:
        """Return the forward and backward FLOPs per training token of `setup`, in ELECTRA's convention."""
        count_flops = (
            _import_built_in_attribute(self.spec.flops_path) if self.spec else self._execute_code().flops
        )
        return float(count_flops(setup))

    def list_architectures(self, setup: Setup) -> list[Architecture]:
        """Return `setup.main`, and `setup.controller` if the objective has a controller."""
        has_controller = (self.spec or self.load_class()).has_controller  # a spec does not import torch
        return [setup.main, setup.controller] if has_controller else [setup.main]

    def load_class(self) -> type["Objective"]:
        """Return the built-in objective's class, or the `OBJECTIVE` that `code` defines."""
        objective_class: type[Objective] = (
            _import_built_in_attribute(self.spec.class_path) if self.spec else self._execute_code().OBJECTIVE
        )
        return objective_class

    def _execute_code(self) -> ModuleType:
        module = ModuleType(__name__)
        try:
            exec(compile(self.code or "", self.name, "exec"), vars(module))
        except Exception as error:
            raise McbertError(
                f"executing {self.name} raised {type(error).__name__}: {get_first_line(error)}"
            ) from error
        if not {"OBJECTIVE", "flops"} <= vars(module).keys():
            raise McbertError(f"{self.name} must define OBJECTIVE, an Objective subclass, and flops(setup)")
        return module


def _import_built_in_attribute(import_path: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{import_path}")
