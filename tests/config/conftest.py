from pathlib import Path

import pytest
import yaml

from tests.config.planning import RAW_EXPERIMENT
from tests.corpus.corpora import generate_prose, write_jsonl


@pytest.fixture
def experiment_file(tmp_path, monkeypatch):
    """Write `RAW_EXPERIMENT`, its corpus and its task to the working directory; return the YAML file."""
    monkeypatch.chdir(tmp_path)
    write_jsonl(Path("text/a.jsonl"), generate_prose(20))
    Path("task.csv").write_text(
        "text,label\n" + "".join(f"row {row_index},{row_index % 2}\n" for row_index in range(20))
    )
    Path("experiment.yaml").write_text(yaml.safe_dump(RAW_EXPERIMENT))
    return Path("experiment.yaml")
