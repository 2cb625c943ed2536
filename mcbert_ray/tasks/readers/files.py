"""Finds a task's files, and reads them as text or JSON."""

import codecs
import io
import json
import re
import sys
from itertools import chain
from typing import Any, TextIO

from mcbert_ray.errors import McbertError
from mcbert_ray.storage.hub import HUB_SCHEME, open_hub_filesystem
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.storage.text import format_decode_error

MAX_JSON_DEPTH = 100


def list_matching_files(pattern: StoragePath) -> list[StoragePath]:
    """Return the files that match `pattern`, in name order. The only wildcard is `*` in the file name."""
    if pattern.scheme == HUB_SCHEME:
        with open_hub_filesystem(pattern.parent) as hub:
            entries = hub.ls(pattern.parent.path)
        files = sorted(StoragePath(HUB_SCHEME, entry["name"]) for entry in entries if entry["type"] == "file")
    else:
        files = pattern.parent.list_files()
    name_regex = re.compile(re.escape(pattern.name).replace(r"\*", ".*"))
    return [file for file in files if name_regex.fullmatch(file.name)]


def resolve_files(path_or_pattern: str) -> list[StoragePath]:
    """Return the files that `path_or_pattern` names or matches. Raise if there is no such file."""
    path = StoragePath.parse(path_or_pattern)
    if path.scheme != HUB_SCHEME and path.get_file_info().is_file:
        return [path]
    if files := list_matching_files(path):
        return files
    raise McbertError(f"{path} is not a file; use the path of a file, whose name may contain the wildcard *")


def read_file_bytes(file: StoragePath) -> bytes:
    """Return the content of `file`, which may be on the Hub."""
    if file.scheme != HUB_SCHEME:
        return file.read_bytes()
    with open_hub_filesystem(file) as hub:
        return bytes(hub.cat_file(file.path))


def open_text(file: StoragePath, encoding: str) -> TextIO:
    """Return `file` decoded with `encoding`: a seekable stream with universal newlines and no BOM."""
    content, codec = read_file_bytes(file), "utf-8-sig" if encoding == "utf-8" else encoding
    decoder = codecs.getincrementaldecoder(codec)()
    for line_number, line in enumerate(chain(io.BytesIO(content), [b""]), 1):
        try:
            decoder.decode(line, final=not line).encode()  # UTF-7 can decode to a lone surrogate
        except UnicodeError:
            message = format_decode_error(encoding, "task")
            raise McbertError(f"{file}, line {line_number - (not line)}: {message}") from None
    return io.TextIOWrapper(io.BytesIO(content), codec)


def parse_json(text: str, file: StoragePath, first_line_number: int = 1) -> Any:
    """Return the parsed JSON value of `text`, which starts at line `first_line_number` of `file`."""
    try:
        parsed_value = json.loads(text)
        if (
            text.count("[") + text.count("{") > MAX_JSON_DEPTH
            and _compute_depth(parsed_value) > MAX_JSON_DEPTH
        ):
            raise RecursionError
        if re.search(r"\\u[dD]", text):
            json.dumps(parsed_value, ensure_ascii=False).encode()  # raises for a lone surrogate
        return parsed_value
    except json.JSONDecodeError as error:
        line_number = first_line_number + error.lineno - 1
        raise McbertError(
            f"{file}, line {line_number}: the JSON is invalid ({error.msg}); correct the syntax"
        ) from None
    except UnicodeEncodeError as error:
        message = f"{error.object[error.start]!a} is a lone surrogate; remove this escape sequence"
    except RecursionError:
        message = f"the JSON is nested more than {MAX_JSON_DEPTH} levels deep; flatten the value"
    except ValueError:
        message = f"an integer has more than {sys.get_int_max_str_digits():,} digits; write it as a string"
    raise McbertError(f"{file}, from line {first_line_number}: {message}")


def _compute_depth(root: Any) -> int:
    """Return the nesting depth of the arrays and objects in `root`."""
    depth, level_values = 0, [root]
    while containers := [value for value in level_values if isinstance(value, (list, dict))]:
        level_values = [
            child for parent in containers for child in (parent.values() if type(parent) is dict else parent)
        ]
        depth += 1
    return depth
