import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pytest

from mcbert_ray.storage.path import StoragePath
from mcbert_ray.tasks.readers.glue import read_glue_task
from mcbert_ray.tasks.store import read_evaluator, read_examples

REPOSITORY_PATH = "datasets/nyu-mll/glue"
# `huggingface_hub` reads HF_ENDPOINT at import, so this script runs in a subprocess.
STORE_TASKS_SCRIPT = """
import json, sys
from mcbert_ray.config.load import load_experiment
from mcbert_ray.errors import McbertError
from mcbert_ray.tasks.store import ensure_task_stored
experiment = load_experiment(json.loads(sys.argv[1]))
for task in experiment.sweep.tasks:
    try:
        print(ensure_task_stored(experiment, task.name).dev_rows)
    except McbertError as error:
        print(error)
"""


@pytest.fixture
def hub_endpoint(real_data_directory):
    root_directory = real_data_directory / "glue-parquet"

    def build_entry(file):
        return {
            "type": "file",
            "path": str(file.relative_to(root_directory)),
            "size": file.stat().st_size,
            "oid": "0",
        }

    class FakeHubHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlparse(self.path).path)
            target_path, body = root_directory / path.partition("/main/")[2], None
            if path.startswith(f"/{REPOSITORY_PATH}/resolve/") and target_path.is_file():
                body = target_path.read_bytes()
            elif path.startswith(f"/api/{REPOSITORY_PATH}/tree/"):
                body = (
                    json.dumps([*map(build_entry, target_path.iterdir())]).encode()
                    if target_path.is_dir()
                    else None
                )
            elif path.startswith(f"/api/{REPOSITORY_PATH}"):
                body = json.dumps({"id": "nyu-mll/glue"}).encode()
            self.send_response(200 if body else 404)
            self.send_header("X-Error-Code", "EntryNotFound" if REPOSITORY_PATH in path else "RepoNotFound")
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            self.wfile.write(body or b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHubHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_hub_tasks_are_downloaded_once_and_then_read_offline(hub_endpoint, real_data_directory, tmp_path):
    custom_task = {
        "name": "custom",
        "text": "sentence",
        "train": f"hf://{REPOSITORY_PATH}/cola/train-*.parquet",
    }
    custom_task["dev"] = f"hf://{REPOSITORY_PATH}/cola/validation-00000-of-00001.parquet"
    missing_task = {"name": "missing", "train": "hf://datasets/no/such/train.csv"}

    def store_tasks(tasks, offline):
        raw_experiment = {"name": "run", "storage": str(tmp_path), "sweep": {"tasks": tasks}}
        raw_experiment["models"] = {"model": {"pretrained": "owner/model"}}
        environment = {"HF_ENDPOINT": hub_endpoint, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": offline}
        environment |= {"HF_TOKEN": "", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
        command = [sys.executable, "-c", STORE_TASKS_SCRIPT, json.dumps(raw_experiment)]
        return subprocess.check_output(command, env=os.environ | environment, text=True).splitlines()

    tasks = ["rte", custom_task, "sst2", missing_task]
    *dev_row_counts, missing_directory_error, missing_repository_error = store_tasks(tasks, offline="0")
    assert dev_row_counts == ["277", "1043"]
    assert missing_directory_error.startswith(f"cannot read hf://{REPOSITORY_PATH}/sst2")
    assert missing_repository_error.startswith("cannot read hf://datasets/no/such")
    run = StoragePath.parse(tmp_path / "run")
    assert (
        read_examples(run, "rte", "train")
        == read_glue_task(StoragePath.parse(real_data_directory / "glue"), "rte").train
    )
    assert read_evaluator(run, "custom").classes == ("acceptable", "unacceptable")

    *dev_row_counts, offline_error = store_tasks(["rte", custom_task, "mrpc"], offline="1")
    assert dev_row_counts == ["277", "1043"]
    assert offline_error.startswith(f"cannot read hf://{REPOSITORY_PATH}/mrpc")
