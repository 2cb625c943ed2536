"""Sources on the Hub and on S3, each served by a fake server on loopback."""

import gzip
import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from huggingface_hub import HfFileSystem, constants

from mcbert_ray.corpus.preflight import is_corpus_prepared, validate_corpus_sources
from mcbert_ray.corpus.tokenizer import fetch_tokenizer
from mcbert_ray.errors import McbertError
from tests.corpus.corpora import (
    PreparedCorpus,
    create_experiment,
    format_jsonl,
    generate_prose,
    read_source_texts,
    serialize_parquet,
    write_jsonl,
)
from tests.s3 import get_aws_environment, run_s3_server

DOCUMENT_TEXTS = generate_prose(120)
VOCAB_FILE_CONTENT = b"[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nmill\n"
HUB_FILES = {
    "README.md": b"A dataset.",
    "en/test-00000-of-00001.parquet": serialize_parquet(["Kept for testing."]),
    "en/train-00000-of-00002.parquet": serialize_parquet(DOCUMENT_TEXTS[:100], row_group_size=10),
    "en/train-00001-of-00002.parquet": serialize_parquet(DOCUMENT_TEXTS[100:]),
    "de/part.jsonl.gz": gzip.compress(format_jsonl(["Guten Tag."]).encode()),
}
HUB_ENTRIES = [{"type": "directory", "path": name, "oid": "0"} for name in ("de", "en")] + [
    {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
    for name, content in HUB_FILES.items()
]


class FakeHubHandler(BaseHTTPRequestHandler):
    """Serves one dataset, `owner/books`, and the tokenizer of `owner/model`."""

    def do_GET(self):
        url = urlsplit(self.path)
        path, query = unquote(url.path), parse_qs(url.query)
        if match := re.fullmatch(r"/api/datasets/owner/books/tree/main/?(.*)", path):
            path_pattern = re.escape(match[1] and f"{match[1]}/")
            path_pattern += ".+" if query.get("recursive", [""])[0].lower() == "true" else "[^/]+"
            if entries := [entry for entry in HUB_ENTRIES if re.fullmatch(path_pattern, entry["path"])]:
                return self.send_body(200, json.dumps(entries).encode())
            return self.send_body(404, b"", "EntryNotFound")
        if re.fullmatch(r"/api/datasets/owner/books(/revision/main)?", path):
            return self.send_body(200, json.dumps({"id": "owner/books", "sha": "0" * 40}).encode())
        if path.startswith("/api/models/owner/model/tree/"):
            entry = {"type": "file", "path": "vocab.txt", "size": len(VOCAB_FILE_CONTENT), "oid": "1" * 40}
            return self.send_body(200, json.dumps([entry]).encode())
        if path.startswith("/api/models/owner/model"):
            model_info = {"id": "owner/model", "sha": "0" * 40, "siblings": [{"rfilename": "vocab.txt"}]}
            return self.send_body(200, json.dumps(model_info).encode())
        if re.fullmatch(r"/owner/model/resolve/\w+/vocab.txt", path):
            return self.send_body(200, VOCAB_FILE_CONTENT)
        if match := re.fullmatch(r"/datasets/owner/books/resolve/main/(.*)", path):
            first_byte_index, last_byte_index = map(int, re.findall(r"\d+", self.headers["Range"]))
            return self.send_body(206, HUB_FILES[match[1]][first_byte_index : last_byte_index + 1])
        return self.send_body(404, b"", "RepoNotFound")

    def do_HEAD(self):
        self.do_GET()

    def do_POST(self):
        requested_paths = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        self.send_body(
            200, json.dumps([entry for entry in HUB_ENTRIES if entry["path"] in requested_paths]).encode()
        )

    def send_body(self, status, body, error_code=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Error-Code", error_code)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", "1" * 40)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


def set_hub_port(monkeypatch, port):
    endpoint = f"http://127.0.0.1:{port}"
    url_template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    HfFileSystem.clear_instance_cache()


@pytest.fixture
def serve_fake_hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHubHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        set_hub_port(monkeypatch, server.server_port)
        yield
        server.shutdown()
    HfFileSystem.clear_instance_cache()


@pytest.fixture
def closed_port():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket.getsockname()[1]


def test_hub_dataset_reads_only_train_split(tmp_path, serve_fake_hub):
    corpus = PreparedCorpus(tmp_path, "hf://datasets/owner/books/en")
    assert corpus.count_stored_tokens() == corpus.count_expected_tokens(DOCUMENT_TEXTS)
    assert corpus.summary["skipped"] == {"files of the data set's test and validation splits": 1}


def test_hub_file_pattern_and_directory_yield_expected_texts(serve_fake_hub):
    assert read_source_texts("hf://datasets/owner/books/de/part.jsonl.gz") == ["Guten Tag."]
    assert read_source_texts("hf://datasets/owner/books/en/test-*") == ["Kept for testing."]
    assert read_source_texts("hf://datasets/owner/books", read_bytes=300) == ["Guten Tag.", *DOCUMENT_TEXTS]
    with pytest.raises(McbertError, match=r"^hf://.*part.jsonl.gz, line 1: found 'id', 'text'.*text_column$"):
        read_source_texts("hf://datasets/owner/books/de", text_column="body")


@pytest.mark.parametrize("path", ["hf://datasets/owner/nothing", "hf://datasets/owner/books/fr"])
def test_missing_hub_path_raises_single_line_error(tmp_path, serve_fake_hub, path):
    with pytest.raises(McbertError, match=rf"^cannot read {path}: .*check the path.*$"):
        validate_corpus_sources(create_experiment(tmp_path, path))


def test_unreachable_hub_raises_only_before_corpus_is_prepared(
    tmp_path, serve_fake_hub, monkeypatch, closed_port
):
    experiment = PreparedCorpus(tmp_path / "prepared", "hf://datasets/owner/books/en").experiment
    set_hub_port(monkeypatch, closed_port)
    assert is_corpus_prepared(experiment)
    with pytest.raises(McbertError, match=r"^cannot read hf://.*the network.*$"):
        validate_corpus_sources(create_experiment(tmp_path, "hf://datasets/owner/books/en"))


def test_fetch_tokenizer_downloads_from_hub(tmp_path, serve_fake_hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    assert fetch_tokenizer("owner/model").vocabulary.size == 6


def test_s3_source_and_storage_yield_same_rows_as_local_disk(tmp_path):
    with run_s3_server() as s3:
        bucket, local_path = s3.create_bucket(), write_jsonl(tmp_path / "a.jsonl", DOCUMENT_TEXTS[:50])
        (bucket / "in" / "a.jsonl").write_bytes(Path(local_path).read_bytes())
        remote_corpus = PreparedCorpus(f"{bucket}/runs", f"{bucket}/in/*.jsonl", deduplicate=True)
        assert remote_corpus.read_rows() == PreparedCorpus(tmp_path, local_path, deduplicate=True).read_rows()
        assert is_corpus_prepared(remote_corpus.experiment)
        assert not (remote_corpus.directory / "unfinished").list_files(recursive=True)
        with pytest.raises(McbertError, match=f"{bucket}/out does not exist"):
            validate_corpus_sources(create_experiment(tmp_path / "missing_source", f"{bucket}/out"))


@pytest.mark.slow  # the S3 client retries for several seconds
def test_unreachable_s3_raises_single_line_error(tmp_path, monkeypatch, closed_port):
    for name, value in get_aws_environment(closed_port).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(McbertError, match=r"^cannot read s3://corpus-unreachable/in: .*$"):
        validate_corpus_sources(create_experiment(tmp_path, "s3://corpus-unreachable/in"))


def test_https_source_raises(tmp_path):
    with pytest.raises(McbertError, match="use a local path"):
        validate_corpus_sources(create_experiment(tmp_path, "https://books.invalid/a.txt"))
