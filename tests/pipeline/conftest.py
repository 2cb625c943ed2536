import signal

import pytest

from tests.pipeline.project import Project


@pytest.fixture
def project(tmp_path, monkeypatch, capsys):
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    yield Project(tmp_path, monkeypatch, capsys)
    signal.signal(signal.SIGTERM, sigterm_handler)
