import subprocess
import sys
from pathlib import Path

import pytest

from mcbert_ray.config.load import load_experiment
from mcbert_ray.errors import McbertError
from mcbert_ray.tasks.store import ensure_task_stored, read_encoded_record, read_task_record, validate_tasks
from tests.finetune.tiny_models import MAX_LENGTH, PreparedRun, write_model


@pytest.fixture
def prepared_run(tmp_path):
    file = tmp_path / "rows.csv"
    file.write_text(f"text,label\nab,x\ncd,y\n{'ab ' * 40},x\n")
    task = {"name": "custom", "train": str(file), "dev": str(file)}
    return PreparedRun(tmp_path, {"bert": write_model(tmp_path / "bert", "bert")}, tasks=[task])


def tokenize_task(prepared_run):
    """Return the directory of the task's tokens, which are stored if necessary."""
    return prepared_run.prepare_inputs("bert", "custom")[1]


def test_records_count_truncated_and_overlapping_rows(prepared_run):
    record = read_encoded_record(tokenize_task(prepared_run))
    assert (record.limit, record.train_tokens, record.train_truncated) == (MAX_LENGTH, 4 + 4 + MAX_LENGTH, 1)
    assert read_task_record(prepared_run.run, "custom").overlap == 3


def test_reformatted_source_file_is_not_tokenized_again(prepared_run, tmp_path):
    tokens_file = Path(tokenize_task(prepared_run).path) / "train.safetensors"
    modification_time, source_file = tokens_file.stat().st_mtime_ns, tmp_path / "rows.csv"
    source_file.write_text("\ufeff" + source_file.read_text().replace(",", ";"))
    tokenize_task(prepared_run)
    assert tokens_file.stat().st_mtime_ns == modification_time


def test_changed_metric_or_examples_raise_and_keep_stored_record(prepared_run, tmp_path):
    stored_record = ensure_task_stored(prepared_run.experiment, "custom")
    raw_values = prepared_run.experiment.model_dump(mode="json")
    raw_values["sweep"]["tasks"][0]["metric"] = "matthews"
    with pytest.raises(McbertError, match=r"sweep.tasks.custom.metric is"):
        validate_tasks(load_experiment(raw_values))
    (tmp_path / "rows.csv").write_text("text,label\nab,y\ncd,x\n")
    with pytest.raises(McbertError, match=r"the examples of custom .* differ"):
        ensure_task_stored(prepared_run.experiment, "custom")
    assert read_task_record(prepared_run.run, "custom") == stored_record


def test_store_imports_neither_torch_nor_ray():
    code = "import sys, mcbert_ray.tasks.store; print({'torch', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
