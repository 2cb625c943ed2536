"""Invalid input produces one error line and exit status 1 before Ray starts, and changes no file."""

import signal
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mcbert_ray import cli
from mcbert_ray.config.load import load_experiment
from mcbert_ray.corpus.ray_data import prepare_corpus
from mcbert_ray.errors import McbertError
from tests.command import write_experiment
from tests.corpus.corpora import create_silent_progress
from tests.corpus.test_remote import set_hub_port
from tests.end_to_end.examples import add_sweep
from tests.pipeline.project import read_tree
from tests.s3 import get_aws_environment
from tests.support import create_small_experiment, prepare_plan, train_without_ray

CORPUS_COMMANDS = ["run", "prepare", "search", "pretrain", "plan"]
EXPERIMENT_COMMANDS = [*CORPUS_COMMANDS, "sweep"]
RUN_COMMANDS = ["status", "report", "export", "submission"]
REMOTE_CORPUS_COMMANDS = ["run", "prepare", "search", "pretrain"]  # `plan` does not read remote sources
HUB_MODEL_OVERRIDE = "models={hub_model: {pretrained: owner/model}}"
ABSENT_TASK_OVERRIDE = "sweep.tasks=[{name: custom, train: absent.csv}]"
TASK_SEARCH_OVERRIDE = "pretrain.search={ranges: {learning_rate: [1e-4, 1e-3]}, task: custom, length: 50%}"
INVALID_OVERRIDE_CASES = [
    (CORPUS_COMMANDS, ["corpus.sources=absent"], "absent does not exist"),
    (CORPUS_COMMANDS, ["corpus.sources=empty.txt"], "empty.txt contains no text"),
    (CORPUS_COMMANDS, ["pretrain.batch_size=5000"], "batch size is 5000, but corpus.sources has less than"),
    (
        CORPUS_COMMANDS,
        ["pretrain.search.ranges.batch_size=[4, 5000]"],
        "search: the batch size is 5000, but corpus.sources has less than",
    ),
    (
        REMOTE_CORPUS_COMMANDS,
        ["corpus.sources=hf://datasets/owner/books"],
        "cannot read hf://datasets/owner/books",
    ),
    (REMOTE_CORPUS_COMMANDS, ["corpus.sources=s3://forbidden/text"], "s3://forbidden"),
    (CORPUS_COMMANDS, ["corpus.tokenizer=owner/model"], "cannot load owner/model"),
    (EXPERIMENT_COMMANDS, ["pretrain.flops=1e3"], "less than one step"),
    ([*EXPERIMENT_COMMANDS, "check"], ["pretrain.steps=soon"], "should be a valid integer"),
    (EXPERIMENT_COMMANDS, ["sweep.tasks=[nope]"], "not a GLUE task"),
    (EXPERIMENT_COMMANDS, ["models.model.objective=gpt"], "unknown objective"),
    ([*EXPERIMENT_COMMANDS, "check"], ["storage=empty.txt/runs"], "empty.txt"),
    ([*EXPERIMENT_COMMANDS, "check"], ["storage=s3://forbidden/runs"], "s3://forbidden"),
    ([*EXPERIMENT_COMMANDS, "check"], ["storage=s3://bucket//runs"], "an empty path component"),
    (["sweep"], [], "no checkpoint to sweep"),
    (["run", "sweep", "plan"], [HUB_MODEL_OVERRIDE], "cannot be fetched from the Hub"),
    (["run"], ["sweep.tasks=[rte]"], "hf://datasets/nyu-mll/glue"),
    (["run", "plan"], [ABSENT_TASK_OVERRIDE], "absent.csv"),
    (["search", "pretrain"], [ABSENT_TASK_OVERRIDE, TASK_SEARCH_OVERRIDE], "absent.csv"),
]


class AccessDeniedHandler(BaseHTTPRequestHandler):
    """A fake S3 server that denies every request. With a closed port, the client would retry for seconds."""

    def deny_request(self):
        self.send_response(403)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD = do_POST = do_PUT = deny_request

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module", autouse=True)
def block_external_access():
    with (
        pytest.MonkeyPatch.context() as patch,
        socket.socket() as closed_socket,
        ThreadingHTTPServer(("127.0.0.1", 0), AccessDeniedHandler) as s3_server,
    ):
        closed_socket.bind(("127.0.0.1", 0))
        set_hub_port(patch, closed_socket.getsockname()[1])
        threading.Thread(target=s3_server.serve_forever, args=(0.01,), daemon=True).start()
        for name, value in get_aws_environment(s3_server.server_port).items():
            patch.setenv(name, value)
        yield
        s3_server.shutdown()


@pytest.fixture
def experiment_file(tmp_path):
    (tmp_path / "empty.txt").touch()
    return write_experiment(tmp_path, add_sweep(create_small_experiment(tmp_path), tmp_path))


@pytest.fixture
def run_failing_command(tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "_exit_process", sys.exit)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    for module in ("mcbert_ray.pipeline.run", "mcbert_ray.cluster.connection"):
        monkeypatch.setattr(f"{module}.connect_to_ray", lambda: pytest.fail("Ray was started"))

    def run_and_return_error(*arguments):
        monkeypatch.setattr(sys, "argv", ["mcbert", *map(str, arguments)])
        expected_files = read_tree(tmp_path)
        capsys.readouterr()
        with pytest.raises(SystemExit) as exception_info:
            cli.main()
        captured_output = capsys.readouterr()
        [error_line] = (captured_output.out + captured_output.err + caplog.text).splitlines()
        assert exception_info.value.code == 1
        assert read_tree(tmp_path) == expected_files
        return error_line

    return run_and_return_error


@pytest.mark.parametrize(
    ("commands", "overrides", "expected_message"),
    INVALID_OVERRIDE_CASES,
    ids=[case[2] for case in INVALID_OVERRIDE_CASES],
)
def test_invalid_override_fails_with_cause(
    experiment_file, run_failing_command, commands, overrides, expected_message
):
    for command in commands:
        assert expected_message in run_failing_command(command, experiment_file, *overrides), command


def test_missing_experiment_fails_with_file_name(run_failing_command):
    for command in [*EXPERIMENT_COMMANDS, "check"]:
        assert "absent.yaml is neither a file nor a preset" in run_failing_command(command, "absent.yaml")


def test_corpus_slightly_smaller_than_batch_fails_after_preparation(experiment_file, run_failing_command):
    experiment = load_experiment(experiment_file, ["pretrain.batch_size=1000"])
    with pytest.raises(McbertError, match=r"batch size is 1000, but the corpus has only \d+ training rows"):
        prepare_corpus(experiment, create_silent_progress())
    for command in CORPUS_COMMANDS:
        assert "batch size is 1000, but the corpus has only" in run_failing_command(
            command, experiment_file, "pretrain.batch_size=1000"
        )


def test_changed_setting_of_stored_run_fails_with_key_name(experiment_file, run_failing_command):
    train_without_ray(prepare_plan(experiment_file))
    for command in EXPERIMENT_COMMANDS:
        assert "corpus.sequence_length" in run_failing_command(
            command, experiment_file, "corpus.sequence_length=32"
        )
        assert "models.model.dropout" in run_failing_command(command, experiment_file, "pretrain.dropout=0.3")


@pytest.mark.parametrize("content", ['{"accuracy": 0.9}', "[]"])
def test_directory_with_unrecognized_records_fails(tmp_path, experiment_file, run_failing_command, content):
    (tmp_path / "small").mkdir()
    for name in ("experiment.json", "status.json"):
        (tmp_path / "small" / name).write_text(content)
    for command in [*EXPERIMENT_COMMANDS, *RUN_COMMANDS]:
        assert "not written by mcbert-ray" in run_failing_command(
            command, "small" if command in RUN_COMMANDS else experiment_file
        )


@pytest.mark.parametrize("run", [".", "absent", "empty.txt", "s3://forbidden/run", "s3://"])
def test_path_without_run_fails_with_path_name(tmp_path, experiment_file, run_failing_command, run):
    run_path = run if "://" in run else tmp_path / run
    for command in RUN_COMMANDS:
        assert str(run_path) in run_failing_command(command, run_path)
    assert not (tmp_path / "absent").exists()


def test_output_commands_fail_for_unwritable_path_or_no_trials(experiment_file, run_failing_command):
    experiment = load_experiment(experiment_file)
    (experiment.run / "experiment.json").write_record({"experiment": experiment.model_dump(mode="json")})
    assert "empty.txt is a file" in run_failing_command(
        "report", experiment.run, "--output", "empty.txt/report"
    )
    for command in ("export", "submission"):
        assert "no finished trial" in run_failing_command(command, experiment.run)
