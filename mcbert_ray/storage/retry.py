"""The retry policy for requests to an object store."""

import time
from collections.abc import Callable

RETRY_TIMEOUT_SECONDS = 120
_RETRY_INTERVAL_SECONDS = 2
_NON_RETRYABLE_ERRORS = (
    "ACCESS_DENIED",
    "NO_SUCH_BUCKET",
    "INVALID_ACCESS_KEY_ID",
    "SIGNATURE_DOES_NOT_MATCH",
)
_reachable_roots: set[str] = set()


def retry_request[T](request: Callable[[], T], root_uri: str) -> T:
    """Return `request()`, retrying a transient `OSError` for up to `RETRY_TIMEOUT_SECONDS`.

    Retries start only once a request to the bucket `root_uri` has succeeded in this process, so that a wrong
    endpoint fails immediately.
    """
    deadline = time.monotonic() + RETRY_TIMEOUT_SECONDS
    while True:
        try:
            response = request()
        except OSError as error:
            if not _is_retryable(error) or root_uri not in _reachable_roots or time.monotonic() > deadline:
                raise
            time.sleep(_RETRY_INTERVAL_SECONDS)
        else:
            _reachable_roots.add(root_uri)
            return response


def _is_retryable(error: OSError) -> bool:
    is_missing_file = isinstance(error, FileNotFoundError)
    return not is_missing_file and not any(code in str(error) for code in _NON_RETRYABLE_ERRORS)
