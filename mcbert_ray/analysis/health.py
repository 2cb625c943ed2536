"""The stored pre-training health of a run's checkpoints."""

from mcbert_ray.analysis.stored_run import StoredRun
from mcbert_ray.pretrain.health import Health
from mcbert_ray.sweep.queries import list_cells
from mcbert_ray.sweep.trials import SweepCell


def read_unhealthy_cells(run: StoredRun) -> dict[SweepCell, Health]:
    """Return the health of each cell of `run` whose checkpoint has the health `PLATEAU` or `COLLAPSED`."""
    unhealthy_cells: dict[SweepCell, Health] = {}
    for cell in list_cells(run.experiment):
        if (curve := run.pretrain_curves.get(cell.model, {}).get(cell.pretrain_seed)) is None:
            continue
        # A checkpoint without an entry, such as one past an early stop, defaults to `latest_health`.
        default_health = curve.get("latest_health", Health.COLLAPSED) if curve["health"] else Health.OK
        health = Health(curve.get("checkpoint_health", {}).get(cell.budget, default_health))
        if health is not Health.OK:
            unhealthy_cells[cell] = health
    return unhealthy_cells
