"""Make SIGTERM stop a run as Ctrl-C does: after pre-training has saved its resume state."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def raise_interrupt_on_sigterm() -> Iterator[None]:
    """Raise `KeyboardInterrupt` in the block at the first SIGTERM, unless the caller handles that signal.

    Subsequent SIGTERMs are ignored: `timeout` signals both the process and its process group, and a second
    `KeyboardInterrupt` would abort the wait for the resume state to be saved.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    is_interrupted = False

    def handle_sigterm(signal_number: int, frame: FrameType | None) -> None:
        nonlocal is_interrupted
        if not is_interrupted:
            is_interrupted = True
            raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, handle_sigterm)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def block_sigterm_in_children() -> Iterator[None]:
    """Block SIGTERM in the processes started within the `with` block. Their descendants inherit the mask.

    Slurm signals every process of a job, so a separate process group would not protect Ray's processes.
    This applies to Linux only, where the kernel kills Ray's processes when the driver dies. On other
    platforms, Ray needs SIGTERM to terminate them.
    """
    previous_mask = signal.pthread_sigmask(
        signal.SIG_BLOCK, [signal.SIGTERM] if sys.platform == "linux" else []
    )
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
