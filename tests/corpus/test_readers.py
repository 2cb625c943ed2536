import bz2
import csv
import gzip
import io
import lzma
import zipfile

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcbert_ray.config.corpus import SourceConfig
from mcbert_ray.corpus.readers.documents import MAX_PART_CHARS
from mcbert_ray.corpus.readers.lines import MAX_RECORD_CHARS
from mcbert_ray.corpus.readers.spans import plan_reads
from mcbert_ray.errors import McbertError
from tests.corpus.corpora import (
    format_jsonl,
    generate_prose,
    list_source_without_run,
    read_source_texts,
    serialize_parquet,
)

DOCUMENT_TEXTS = ['She said "no", twice; then left.', "NA", "null", "Zoë pays 3,50 €."]


def format_csv(texts, delimiter=","):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows(
        [("id", "text"), *enumerate(texts)]
    )
    return buffer.getvalue()


def format_wikiextractor(texts):
    return "".join(f'<doc id="1" url="u" title="t">\n{text}\n\n</doc>\n' for text in texts)


# The file name, the function that formats texts, and the source's settings.
FORMATS_BY_NAME = {
    "lines": ("a.txt", lambda texts: "\n".join(texts) + "\n", {"document_per": "line"}),
    "blocks": ("a.txt", "\n\n".join, {"document_per": "block"}),
    "wikiextractor": ("wiki_00", format_wikiextractor, {}),
    "wikiextractor json": ("wiki_00", format_jsonl, {}),
    "jsonl": ("a.jsonl", format_jsonl, {}),
    "csv": ("a.csv", format_csv, {}),
    "semicolons": ("a.csv", lambda texts: format_csv(texts, ";"), {}),
    "tsv": ("a.tsv", lambda texts: format_csv(texts, "\t"), {}),
}
# The suffix to append, and the function that converts the formatted text to bytes.
FILE_VARIANTS = {
    "plain": ("", str.encode),
    "bom and crlf": ("", lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")),
    "blank rows": ("", lambda text: f"\n\n{text}\n \n\n".encode()),
    "no final newline": ("", lambda text: text.rstrip().encode()),
    "gz": (".gz", lambda text: gzip.compress(text.encode())),
    "bz2": (".bz2", lambda text: bz2.compress(text.encode())),
    "xz": (".xz", lambda text: lzma.compress(text.encode(), preset=0)),
    "zstd": (".zst", lambda text: pa.compress(text.encode(), "zstd", asbytes=True)),
}


def write_and_read_texts(directory, file_name, content, **settings):
    (directory / file_name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_source_texts(directory / file_name, **settings)


@pytest.mark.parametrize("format_name", FORMATS_BY_NAME)
def test_every_file_variant_and_encoding_yields_same_documents(tmp_path, format_name):
    file_name, format_texts, settings = FORMATS_BY_NAME[format_name]
    text = format_texts(DOCUMENT_TEXTS)
    for variant, (suffix, encode_text) in FILE_VARIANTS.items():
        texts = write_and_read_texts(tmp_path, file_name + suffix, encode_text(text), **settings)
        assert texts == DOCUMENT_TEXTS, variant
    for encoding in ("utf-16", "cp1252"):
        content = text.encode(encoding)
        assert (
            write_and_read_texts(tmp_path, file_name, content, encoding=encoding, **settings)
            == DOCUMENT_TEXTS
        )


UNICODE_TEXT_STRATEGY = st.text(
    st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="\ufeff<"), max_size=30
)
LINE_STRATEGY = (
    st.one_of(UNICODE_TEXT_STRATEGY, st.text(',;"\\ aé\u2028', max_size=8)).map(str.strip).filter(bool)
)


@pytest.mark.parametrize("format_name", FORMATS_BY_NAME)
@given(
    paragraphs=st.lists(st.lists(LINE_STRATEGY, min_size=1, max_size=3), min_size=1, max_size=8),
    read_bytes=st.integers(8, 99),
)
def test_texts_round_trip_for_any_span_size(tmp_path_factory, format_name, paragraphs, read_bytes):
    file_name, format_texts, settings = FORMATS_BY_NAME[format_name]
    texts = [(" " if format_name == "lines" else "\n").join(lines) for lines in paragraphs]
    directory, content = tmp_path_factory.getbasetemp(), format_texts(texts)
    assert write_and_read_texts(directory, file_name, content, read_bytes=read_bytes, **settings) == texts


@pytest.mark.parametrize("format_name", ["lines", "blocks", "wikiextractor", "jsonl", "parquet"])
def test_large_file_is_split_into_many_reads(tmp_path, format_name):
    parquet_format = ("a.parquet", lambda texts: serialize_parquet(texts, row_group_size=20), {})
    file_name, format_texts, settings = FORMATS_BY_NAME.get(format_name, parquet_format)
    texts = generate_prose(300)
    assert (
        write_and_read_texts(tmp_path, file_name, format_texts(texts), read_bytes=2000, **settings) == texts
    )
    source = SourceConfig(path=str(tmp_path), **settings)
    assert len(plan_reads(source, list_source_without_run(source).files, 2000)) > 5


def test_text_file_is_single_document_by_default(tmp_path):
    assert write_and_read_texts(tmp_path, "a.txt", "\ufeffOne.\r\n\r\nTwo.\r\n") == ["One.\n\nTwo."]


def test_empty_first_file_yields_empty_document(tmp_path):
    (tmp_path / "a.txt").touch()
    (tmp_path / "b.txt").write_text("one")
    assert read_source_texts(tmp_path) == ["", "one"]


def test_long_line_is_split_into_parts_between_words(tmp_path):
    words = [f"w{index}" for index in range(MAX_PART_CHARS // 3)]
    parts = write_and_read_texts(tmp_path, "a.txt", " ".join(words), document_per="line")
    assert len(parts) > 1
    assert max(map(len, parts)) <= MAX_PART_CHARS
    assert " ".join(parts).split() == words


@pytest.mark.parametrize(
    ("file_name", "content", "settings", "expected_texts"),
    [
        ("a.csv", "My corpus, 2024\n\n ID ; Text \n1;one\n;\n2;two\n", {}, ["one", "two"]),
        ("a.csv", 'id,text\r\n1,"one\r\ntwo"\r\n', {}, ["one\ntwo"]),
        ("a.csv", "My corpus, May, 2024\nid,type,text\n1,note,one\n", {}, ["one"]),
        ("a.csv", "My corpus,,\nid,type,text\n1,text,text\n", {}, ["text"]),
        ("a.csv", "text\nwell, yes\n", {}, ["well, yes"]),
        ("a.csv", "id,text,,\n1,one,,\n2,\n", {}, ["one", ""]),
        ("a.tsv", 'id\ttext\n1\t"open\n2\tshut\n', {"quoted": False}, ['"open', "shut"]),
        ("a.csv", "text,body\nno,yes\n", {"text_column": "body"}, ["yes"]),
        ("a.jsonl", '{"Text": "one"}\n{"text": null}\n', {}, ["one", ""]),
        ("a.dat", '{"body": "one"}\n', {"format": "jsonl", "text_column": "body"}, ["one"]),
        ("a.txt", '{"text": "one"}\n', {}, ['{"text": "one"}']),
        ("a.parquet", serialize_parquet(["one", None]), {}, ["one", ""]),
        ("a.txt.gz", gzip.compress(b"one ") + gzip.compress(b"two"), {}, ["one two"]),
    ],
    ids=range(13),
)
def test_irregular_file_yields_expected_texts(tmp_path, file_name, content, settings, expected_texts):
    assert write_and_read_texts(tmp_path, file_name, content, **settings) == expected_texts


def create_zip_archive():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("a.txt", "one")
    return buffer.getvalue()


PROSE_BYTES = " ".join(generate_prose(50)).encode()
INVALID_FILES_BY_MESSAGE = {
    "line 3: the row has 1 fields, but the header has 2": ("a.csv", "id,text\n1,one\ntwo\n"),
    "line 2: the row has 3 fields": ("a.csv", "id,text\n1,well, yes\n"),
    "line 2: a quote is not closed.*quoted: false": ("a.tsv", 'id\ttext\n1\t"open\n2\tshut\n'),
    "line 1: found 'id', 'body'.*text_column": ("a.csv", "id,body\n1,one\n"),
    "line 1: found 'id', 'type', 'body'": ("a.csv", "id,type,body\n1,text,one\n2,image,two\n"),
    "line 1: found 'type', 'body'": ("a.csv", "type,body\ntext,one\ntext,two\n"),
    "line 1: two columns are named": ("a.csv", "text,Text\none,two\n"),
    "line 2: the line is not a complete JSON object": ("a.jsonl", '{"text": "one"}\n{"text": "tw'),
    "line 1: the line is not a complete JSON object": ("a.json", '[{"text": "one"}]'),
    "line 1: 'text' is not a string": ("a.jsonl", '{"text": 3}'),
    "line 3: these bytes are not valid utf-8; set the source's encoding": (
        "a.txt",
        b"one\ntwo\ncaf\xe9 noir\n",
    ),
    "has a NUL character": ("a.csv", "id,text\n1,one\0\n"),
    "is not utf-8 text": ("a.txt", "one".encode("utf-16")),
    "'text' has type int64": ("a.parquet", serialize_parquet([1])),
    "a.parquet: .*corrupted": ("a.parquet", serialize_parquet(DOCUMENT_TEXTS)[:-20]),
    "a.parquet: 'utf-8'.*corrupted": (
        "a.parquet",
        serialize_parquet(pa.array([b"caf\xe9"]).view(pa.string())),
    ),
    "a.txt.gz: .*corrupted": ("a.txt.gz", gzip.compress(PROSE_BYTES)[:-40]),
    "a.txt.zst: .*corrupted": ("a.txt.zst", pa.compress(PROSE_BYTES, "zstd", asbytes=True)[:-40]),
    "is an archive": ("a.zip", create_zip_archive()),
}


@pytest.mark.parametrize("message", INVALID_FILES_BY_MESSAGE)
def test_invalid_file_raises_with_file_line_and_cause(tmp_path, message):
    with pytest.raises(McbertError, match=message) as error_info:
        write_and_read_texts(tmp_path, *INVALID_FILES_BY_MESSAGE[message])
    assert str(tmp_path) in str(error_info.value)
    assert "\n" not in str(error_info.value)


def test_error_in_later_span_counts_lines_from_start_of_file(tmp_path):
    with pytest.raises(McbertError, match="line 201: "):
        write_and_read_texts(tmp_path, "a.jsonl", format_jsonl(generate_prose(200)) + "{\n", read_bytes=2000)


def test_record_exceeding_length_limit_raises(tmp_path):
    with pytest.raises(McbertError, match="line 1: a record is limited to 16,777,216 characters"):
        write_and_read_texts(tmp_path, "a.jsonl", format_jsonl(["a" * MAX_RECORD_CHARS]))


def test_symlink_name_determines_format(tmp_path):
    """In the Hub's cache, a link's target has no extension."""
    (tmp_path / "blob").write_text(format_csv(DOCUMENT_TEXTS))
    (tmp_path / "train.csv").symlink_to("blob")
    assert read_source_texts(tmp_path / "train.csv") == DOCUMENT_TEXTS


def test_pattern_matches_directory_with_dot_in_name(tmp_path):
    (tmp_path / "20231101.en").mkdir()
    (tmp_path / "20231101.en" / "a.txt").write_text("one")
    assert read_source_texts(tmp_path / "*.en") == ["one"]


def test_directory_and_patterns_list_expected_files_in_name_order(tmp_path):
    for file_name in (
        "b.txt",
        "a.txt",
        "in/c.txt",
        "in/d.md",
        "README.md",
        "a.png",
        ".git/config",
        "[x]/e.txt",
    ):
        (tmp_path / file_name).parent.mkdir(exist_ok=True)
        (tmp_path / file_name).write_text(file_name)
    assert read_source_texts(tmp_path) == ["[x]/e.txt", "a.txt", "b.txt", "in/c.txt", "in/d.md"]
    assert read_source_texts(tmp_path / "*.txt") == ["a.txt", "b.txt"]
    assert read_source_texts(tmp_path / "**/*.txt") == ["[x]/e.txt", "a.txt", "b.txt", "in/c.txt"]
    assert read_source_texts(tmp_path / "i*") == ["in/c.txt", "in/d.md"]
    assert read_source_texts(tmp_path / "[x]") == ["[x]/e.txt"]
    assert list_source_without_run(SourceConfig(path=str(tmp_path), max_files=2)).skipped_counts == {
        "README, licence and metadata files": 1,
        ".png files": 1,
        "files beyond max_files": 3,
    }
