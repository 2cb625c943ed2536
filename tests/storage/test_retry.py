import itertools
import types

import pytest

from mcbert_ray.storage import retry

ROOT_URI = "s3://bucket"


@pytest.fixture(autouse=True)
def fake_clock(monkeypatch):
    """Reset `_reachable_roots`, and return a fake `time` module whose clock advances only in `sleep`."""
    sleep_durations = []
    clock = types.SimpleNamespace(monotonic=lambda: sum(sleep_durations), sleep=sleep_durations.append)
    monkeypatch.setattr(retry, "time", clock)
    monkeypatch.setattr(retry, "_reachable_roots", set())
    return clock


def create_request(errors):
    """Return a request that raises the next of `errors`, and succeeds once `errors` is exhausted."""
    errors = iter(errors)

    def send_request():
        if error := next(errors, None):
            raise error
        return "response"

    return send_request


def test_transient_error_of_reachable_bucket_is_retried_until_timeout(fake_clock):
    retry.retry_request(create_request([]), ROOT_URI)
    assert retry.retry_request(create_request([OSError("timeout")] * 3), ROOT_URI) == "response"
    start_time = fake_clock.monotonic()
    with pytest.raises(OSError, match="timeout"):
        retry.retry_request(create_request(itertools.repeat(OSError("timeout"))), ROOT_URI)
    assert fake_clock.monotonic() - start_time == pytest.approx(retry.RETRY_TIMEOUT_SECONDS, abs=5)


@pytest.mark.parametrize(
    ("root_uri", "error"),
    [
        ("s3://never-reached", OSError("timeout")),
        (ROOT_URI, OSError("AWS Error ACCESS_DENIED")),
        (ROOT_URI, FileNotFoundError()),
    ],
)
def test_unreached_bucket_or_non_retryable_error_raises_immediately(root_uri, error):
    retry.retry_request(create_request([]), ROOT_URI)
    with pytest.raises(type(error)):
        retry.retry_request(create_request([error]), root_uri)
