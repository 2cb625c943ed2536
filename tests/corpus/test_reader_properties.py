"""On a fuzzed file, the corpus readers return documents or raise a single-line error."""

import bz2
import gzip
import json
import lzma

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcbert_ray.config.corpus import SourceConfig
from mcbert_ray.corpus.readers.files import list_source_files
from mcbert_ray.corpus.readers.probe import probe_expansion
from mcbert_ray.storage.path import StoragePath
from tests.corpus.corpora import read_source_texts
from tests.fuzzing import (
    TEXT_ENCODINGS,
    allow_one_line_error,
    fuzz_settings,
    generate_parquet,
    mutate_bytes,
    mutate_value,
)

JSON_RECORDS = [{"id": 1, "text": "One. Two."}, {"id": 2, "text": "Zoë"}]
JSON_LINES = "\n".join(map(json.dumps, JSON_RECORDS)).encode()
CSV_CONTENT = b'id,text\n1,"One, ""two""\nthree"\n2,four\n'
COMPRESSION_FUNCTIONS = [
    lambda content: gzip.compress(content, mtime=0),
    bz2.compress,
    lambda content: lzma.compress(content, preset=0),
    lambda content: pa.compress(content, "zstd", asbytes=True),
]
CONTENT_STRATEGIES = {
    "a.txt": mutate_bytes("One. Two.\n\nZoë.\nFour\n".encode()),
    "wiki_00": mutate_bytes(b'<doc id="1" url="u" title="t">\nOne.\n\n</doc>\n' * 2),
    "a.jsonl": mutate_bytes(JSON_LINES)
    | mutate_value(JSON_RECORDS[0]).map(lambda row: json.dumps(row).encode()),
    "a.csv": mutate_bytes(CSV_CONTENT),
    "a.tsv": mutate_bytes(CSV_CONTENT.replace(b",", b"\t")),
    "a.parquet": generate_parquet(["id", "text"]),
    "a.jsonl.gz": st.sampled_from([compress(JSON_LINES) for compress in COMPRESSION_FUNCTIONS]).flatmap(
        mutate_bytes
    ),
    "a.csv.gz": st.builds(
        lambda compress, content: compress(content),
        st.sampled_from(COMPRESSION_FUNCTIONS),
        mutate_bytes(CSV_CONTENT),
    ),
}
SOURCE_SETTINGS_STRATEGY = st.fixed_dictionaries(
    {
        "encoding": TEXT_ENCODINGS,
        "format": st.sampled_from([None] * 15 + ["text", "wikiextractor", "jsonl", "csv", "parquet"]),
        "document_per": st.sampled_from(["file", "line", "block"]),
        "quoted": st.booleans(),
    }
)


@pytest.mark.parametrize("file_name", CONTENT_STRATEGIES)
@fuzz_settings
@given(data=st.data(), settings=SOURCE_SETTINGS_STRATEGY, read_bytes=st.sampled_from([2**23, 16]))
def test_reader_on_fuzzed_file_returns_documents_or_raises_single_line_error(
    tmp_path, file_name, data, settings, read_bytes
):
    (file := tmp_path / file_name).write_bytes(
        data.draw(CONTENT_STRATEGIES[file_name] | st.binary(max_size=40))
    )
    source = SourceConfig(path=str(file), **settings)
    with allow_one_line_error():
        probe_expansion(source, list_source_files(source, StoragePath.parse(tmp_path / "run")).files)
        texts = read_source_texts(file, read_bytes, **settings)
        assert all(text == text.strip() for text in texts)
