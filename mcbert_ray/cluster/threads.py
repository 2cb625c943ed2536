"""Background calls that do not block the process from exiting."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def run_in_background[T](function: Callable[[], T]) -> Future[T]:
    """Call `function` in a daemon thread, and return a future of its result.

    A `ThreadPoolExecutor` joins its threads at exit, which would delay the exit after Ctrl-C.
    """
    future: Future[T] = Future()

    def resolve_future() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=resolve_future, daemon=True).start()
    return future
