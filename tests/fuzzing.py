"""Hypothesis strategies for malformed input, and the property that every reader must have.

Set MCBERT_FUZZ_EXAMPLES to change Hypothesis's `max_examples` (default: 100).
"""

import io
import json
import os
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from mcbert_ray.errors import McbertError

MAX_MESSAGE_LENGTH = 2000
fuzz_settings = settings(
    max_examples=int(os.environ.get("MCBERT_FUZZ_EXAMPLES", 100)), suppress_health_check=list(HealthCheck)
)

BYTE_FRAGMENTS = [
    *(bytes([byte]) for byte in b"\0\t\n\r \"#&'*,-.:;<>?[\\]{|}!%019\x1f\x80\xff"),
    *(
        b"\xef\xbb\xbf",
        b"\xff\xfe",
        "\u2028".encode(),
        "\u0663".encode(),
        "\u00b2".encode(),
        b"\\ud800",
        b"\\n",
    ),
    *(b"null", b"NaN", b"-1", b"1e999", b"true", b"9" * 23, b"9" * 5000, b"[" * 5000, b'{"a":' * 5000),
]
TEXT_ENCODINGS = st.sampled_from(
    ["utf-8"] * 12
    + ["utf-8-sig", "utf-16", "utf-32", "utf-7", "cp1252", "shift_jis", "unicode_escape", "idna"]
)
SCALAR_VALUES = st.one_of(
    st.sampled_from([None, True, "", " ", "a", "b", "a\nb", "\ud800", -1, 0, 1, 2, 10**9, 10**23, 10**400]),
    st.sampled_from([0.5, 1e-320, 1e39, 1e308, float("inf"), float("nan"), "9" * 5000, "1,5"]),
    st.text(max_size=5),
)
JSON_VALUES = st.recursive(
    SCALAR_VALUES,
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(st.text(max_size=3), children, max_size=3)
    ),
    max_leaves=5,
)
_PARQUET_COLUMNS = [
    pa.array(["a", "b", "c", "d"]),
    pa.array(["a", None, "", "a"]).dictionary_encode(),
    pa.array([b"a", b"\xff", b"", b"b"]).view(pa.string()),
    pa.array([b"a", b"\xff", b"", b"b"]),
    pa.array([0, 1, 0, 1]),
    pa.array([0, -1, 2**62, 1]),
    pa.array([0.5, 1e300, float("inf"), -0.0]),
    pa.array([2**62, 0, 1, 1], pa.timestamp("ms")),
    pa.array([[0], [], [1], None]),
    pa.array([{"a": 1}] * 4),
    pa.nulls(4),
]


@contextmanager
def allow_one_line_error():
    """Suppress a `McbertError` whose message is one short, UTF-8-encodable line. Other errors propagate."""
    try:
        yield
    except McbertError as error:
        assert len(str(error).splitlines()) == 1
        assert len(str(error).encode().decode()) <= MAX_MESSAGE_LENGTH


@st.composite
def mutate_bytes(draw, content, fragments=BYTE_FRAGMENTS):
    """Draw `content` with up to three ranges replaced by one of `fragments` or by random bytes."""
    for _ in range(draw(st.integers(0, 3))):
        start_index = draw(st.sampled_from(range(len(content) + 1)))
        stop_index = start_index + draw(st.sampled_from([0, 0, 1, 1, 2, 8, len(content)]))
        content = (
            content[:start_index]
            + draw(st.sampled_from(fragments) | st.binary(max_size=3))
            + content[stop_index:]
        )
    return content


def _list_nested_entries(container):
    """Return a (container, key) pair for each value nested in `container`."""
    if not isinstance(container, dict | list):
        return []
    keys = container if isinstance(container, dict) else range(len(container))
    return [entry for key in keys for entry in [(container, key), *_list_nested_entries(container[key])]]


@st.composite
def mutate_value(draw, value):
    """Draw a copy of the JSON `value` in which the root or one nested value is replaced or removed."""
    root = json.loads(json.dumps([value]))
    container, key = draw(st.sampled_from(_list_nested_entries(root)[::-1]))
    container[key] = draw(SCALAR_VALUES | JSON_VALUES)
    if container is not root and draw(st.integers(0, 9)) == 9:
        del container[key]
    return root[0]


@st.composite
def generate_parquet(draw, column_names):
    """Draw a Parquet file with the columns `column_names` in any type, and with any Hugging Face metadata."""
    columns = [draw(st.just(_PARQUET_COLUMNS[0]) | st.sampled_from(_PARQUET_COLUMNS)) for _ in column_names]
    features = {"info": {"features": {name: {"names": ["no", "yes"]} for name in column_names}}}
    metadata = draw(mutate_value(features).map(json.dumps) | mutate_bytes(json.dumps(features).encode()))
    table, buffer = pa.table(columns, names=column_names), io.BytesIO()
    pq.write_table(table.replace_schema_metadata({"huggingface": metadata}), buffer, compression="none")
    return draw(st.just(buffer.getvalue()) | mutate_bytes(buffer.getvalue()))
