import pytest

from mcbert_ray.errors import McbertError
from tests.corpus.corpora import (
    PreparedCorpus,
    build_corpus,
    create_experiment,
    generate_prose,
    read_corpus_files,
    write_jsonl,
)


@pytest.fixture
def run_jobs_on_ray(start_local_ray):
    from mcbert_ray.corpus.ray_data import run_on_ray

    return run_on_ray


def test_parallel_build_writes_same_bytes_as_serial_build(tmp_path, run_jobs_on_ray):
    source_file = write_jsonl(tmp_path / "a.jsonl", generate_prose(150) * 2)
    experiment = create_experiment(tmp_path / "parallel", source_file, deduplicate=True)
    build_corpus(experiment, run_jobs_on_ray)
    serial_corpus = PreparedCorpus(tmp_path / "serial", source_file, deduplicate=True)
    assert read_corpus_files(experiment) == read_corpus_files(serial_corpus.experiment)


def test_worker_error_is_raised_on_driver_as_single_line(tmp_path, run_jobs_on_ray):
    source_file = write_jsonl(tmp_path / "a.jsonl", [*generate_prose(100), 7])
    with pytest.raises(McbertError) as error_info:
        build_corpus(create_experiment(tmp_path, source_file), run_jobs_on_ray)
    expected_message = f"{source_file}, line 101: 'text' is not a string; set the source's text_column"
    assert str(error_info.value) == expected_message
