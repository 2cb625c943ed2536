"""A small sweep for test experiments, and the code examples in docs/."""

import re
from pathlib import Path

from tests.support import CORPUS_WORDS

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


def add_sweep(settings, directory):
    """Write a two-class task to `directory`, and return `settings` with a sweep over that task."""
    rows = [
        f"{CORPUS_WORDS[index % 12]} {CORPUS_WORDS[index % 7]},{'early' if index % 12 < 6 else 'late'}"
        for index in range(84)
    ]
    (directory / "task.csv").write_text("\n".join(["text,label", *rows]))
    task = {"name": "half", "train": str(directory / "task.csv")}
    return settings | {
        "sweep": {"tasks": [task], "learning_rates": 1e-3, "batch_sizes": 8, "seeds": 2, "epochs": 2}
    }


def read_code_blocks(page_name, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (DOCS_DIRECTORY / page_name).read_text(), re.MULTILINE | re.DOTALL
    )
