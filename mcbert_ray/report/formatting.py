"""Formatting of numbers, names and lists for the report. It imports only the standard library."""

import re
from collections.abc import Iterable

UNHEALTHY_MARKER = "!"
INCOMPLETE_MARKER = "?"
_TASK_TITLES = {
    "cola": "CoLA",
    "sst2": "SST-2",
    "mrpc": "MRPC",
    "stsb": "STS-B",
    "qqp": "QQP",
    "mnli": "MNLI",
    "qnli": "QNLI",
    "rte": "RTE",
}


def format_task(task: str) -> str:
    """Return the published spelling of a GLUE `task`, or any other name unchanged."""
    return _TASK_TITLES.get(task, task)


def format_scientific(number: float) -> str:
    """Return `number` in scientific notation with up to two significant digits: 1.6e19, 2e-5."""
    mantissa, exponent = f"{number:.1e}".split("e")
    return f"{mantissa.removesuffix('.0')}e{int(exponent)}" if number else "0"


def format_budget(budget: str) -> str:
    """Return `budget` with its unit. The budgets `untrained` and `published` have no unit."""
    if budget.startswith("step-"):
        return f"{int(budget.removeprefix('step-')):,} steps"
    return f"{budget} FLOPs" if budget[0].isdigit() else budget


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, pluralized unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(names: Iterable[str], max_count: int = 4) -> str:
    """Return the distinct `names` as "a, b and c". Above `max_count` names, end with "<n> more"."""
    names = list(dict.fromkeys(names))
    if len(names) > max_count:
        names = [*names[: max_count - 1], f"{len(names) - max_count + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def format_duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:,.1f} h"
    return f"{seconds / 60:.1f} min" if seconds >= 60 else f"{seconds:.1f} s"


def escape_markdown(text: str) -> str:
    """Return `text` on one line with its Markdown syntax escaped, as a heading or a table cell needs."""
    return re.sub(r"[\\`*_\[\]<>|&#~$!]", r"\\\g<0>", " ".join(text.split()))
