import io
import types

import pytest
from rich.console import Console

from mcbert_ray.progress import Progress


def collect_remaining_seconds(monkeypatch, total_count, done_counts_by_time):
    """Return the estimated remaining seconds after each update in `done_counts_by_time`, on a fake clock."""
    progress, estimates = Progress(Console(file=io.StringIO())), []
    for now, done_count in done_counts_by_time.items():
        monkeypatch.setattr("mcbert_ray.progress.time", types.SimpleNamespace(monotonic=lambda now=now: now))
        progress.update("sweep", done_count, total_count)
        estimates.append(progress.get_snapshot()["activities"][0]["seconds_left"])
    return estimates


@pytest.mark.parametrize("resumed_count", [0, 40])
def test_remaining_time_excludes_startup(monkeypatch, resumed_count):
    new_counts = {0: 0, 30: 0, 60: 1, 63: 2, 120: 21}
    done_counts = {now: resumed_count + new_count for now, new_count in new_counts.items()}
    estimates = collect_remaining_seconds(monkeypatch, resumed_count + 100, done_counts)
    assert estimates == [None, None, None, None, 79 * 3]


def test_remaining_time_is_not_estimated_from_burst_of_concurrent_trials(monkeypatch):
    estimates = collect_remaining_seconds(monkeypatch, 25, {0: 0, 600: 1, 615: 8, 1200: 9})
    assert estimates == [None, None, None, 1200]
