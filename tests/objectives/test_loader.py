import pytest

from mcbert_ray.config.objectives import OBJECTIVE_SPECS
from mcbert_ray.objectives.loader import ObjectiveSource
from tests.objectives.examples import create_objective


@pytest.mark.parametrize("objective_name", OBJECTIVE_SPECS)
def test_spec_paths_resolve_and_requirements_match_class(objective_name):
    spec, objective = OBJECTIVE_SPECS[objective_name], create_objective(objective_name)
    assert ObjectiveSource.from_name(objective_name).count_flops_per_token(objective.setup) > 0
    assert spec.has_controller == objective.has_controller
    assert spec.requires_segments == (objective.encoder.segments is not None)
