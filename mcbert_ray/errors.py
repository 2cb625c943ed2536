"""The error types that the command line reports in one line without a traceback, and message helpers."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


class McbertError(Exception):
    """An error that the user can fix. The message names the cause and the fix."""


class StoppedError(McbertError):
    """The run stopped cleanly before completion, and resumes when it is started again."""


class DivergedError(McbertError):
    """A model's loss is no longer finite."""


class DeviceError(RuntimeError):
    """A process can no longer use its GPU. Any of the trials that shared the process may be the cause."""


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return a hint for the unknown `name`: the closest of `choices`, or all choices if none is close."""
    choices = list(choices)
    close_matches = get_close_matches(name.lower(), choices, n=1)
    return f"did you mean '{close_matches[0]}'?" if close_matches else f"choose from {', '.join(choices)}"


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether `error` or one of its causes is an allocation failure.

    CUDA, cuBLAS, Triton and the compiler raise different types, so the messages are also matched.
    """
    if error is None:
        return False
    oom_match = re.search("out ?of ?memory|alloc_failed", f"{type(error).__name__} {error}", re.IGNORECASE)
    return bool(oom_match) or is_out_of_memory(error.__cause__ or error.__context__)


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its type name if the message is empty."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
