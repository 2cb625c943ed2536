"""The shipped cluster files, and the fake servers that their tests use."""

import re
import socket
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import yaml

from tests.conftest import skip_unless_ci

REPOSITORY_ROOT = Path(__file__).parents[2]
CLUSTERS_DIRECTORY = REPOSITORY_ROOT / "experiments" / "clusters"
AWS_CLUSTER_FILE, SSH_CLUSTER_FILE, RAYJOB_FILE = (
    REPOSITORY_ROOT / "cluster.yaml",
    CLUSTERS_DIRECTORY / "ssh.yaml",
    CLUSTERS_DIRECTORY / "rayjob.yaml",
)
BIN_DIRECTORY = Path(sys.executable).parent
TINY_DEMO_OVERRIDES = [
    "pretrain.steps=20",
    "pretrain.seeds=1",
    "pretrain.checkpoints=[100%]",
    "models={roberta: {objective: roberta}}",
    "sweep.tasks=[{name: mood, train: 'synthetic://mood/train.csv', dev: 'synthetic://mood/dev.csv'}]",
    "sweep.learning_rates=[1e-3]",
    "sweep.seeds=1",
    "sweep.epochs=1",
]


def read_yaml(yaml_file):
    return yaml.safe_load(yaml_file.read_text())


def read_ray_environment():
    return dict(
        re.findall(r"^export (\w+)=(.*)$", (CLUSTERS_DIRECTORY / "environment.sh").read_text(), re.MULTILINE)
    )


def require_loopback_only():
    """Skip unless loopback is the only interface: a multi-node cluster listens on every interface."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        skip_unless_ci("needs a network namespace that has only the loopback interface")


@contextmanager
def run_http_server(handle_request):
    """Yield the URL of a server on loopback. `handle_request` returns the response's status and body."""

    class RequestHandler(BaseHTTPRequestHandler):
        def send_reply(self):
            status, body = handle_request(self)
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_PUT = do_POST = send_reply

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class FakeInstanceMetadata:
    """A fake of EC2's instance metadata service in version 2 (IMDSv2), which requires a token."""

    def __init__(self):
        self.has_spot_notice = False
        self.request_count = 0

    def __call__(self, request):
        if (request.command, request.path) == ("PUT", "/latest/api/token"):
            return (200, b"token") if request.headers["X-aws-ec2-metadata-token-ttl-seconds"] else (400, b"")
        if request.headers["X-aws-ec2-metadata-token"] != "token":
            return 401, b""
        is_notice_request = self.has_spot_notice and request.path == "/latest/meta-data/spot/instance-action"
        self.request_count += 1
        return (
            (200, b'{"action": "terminate", "time": "2027-01-01T00:00:00Z"}')
            if is_notice_request
            else (404, b"")
        )
