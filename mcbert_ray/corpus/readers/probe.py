"""Finds files that exceed `MAX_EXPANSION_RATIO` before a corpus is prepared, at a bounded cost."""

import math
from collections.abc import Sequence

from mcbert_ray.config.corpus import SourceConfig
from mcbert_ray.corpus.readers.documents import read_documents
from mcbert_ray.corpus.readers.files import FORMATS_BY_SUFFIX, SourceFile
from mcbert_ray.corpus.readers.spans import Span, decompress_prefix

MAX_PROBED_FILE_COUNT = 32
_PROBED_BYTES = 2**23  # the total compressed size that is read from one source
_UNCOMPRESSED_SUFFIXES = tuple(FORMATS_BY_SUFFIX.keys() - {".parquet"})


def probe_expansion(source: SourceConfig, files: Sequence[SourceFile]) -> None:
    """Decompress a prefix of evenly spaced `files`, and raise if a prefix exceeds `MAX_EXPANSION_RATIO`."""
    candidate_files = [
        file for file in files if not file.storage_path.name.lower().endswith(_UNCOMPRESSED_SUFFIXES)
    ]
    probed_files = candidate_files[:: max(1, math.ceil(len(candidate_files) / MAX_PROBED_FILE_COUNT))]
    for file in probed_files:
        byte_count = _PROBED_BYTES // len(probed_files)
        if file.suffix == ".parquet" and file.byte_count <= byte_count:
            for _ in read_documents(source, Span(file, file.byte_count)):
                pass
        else:
            decompress_prefix(file, byte_count)
