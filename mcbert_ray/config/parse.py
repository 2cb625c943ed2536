"""Parse YAML, and limit the size of an experiment's raw values before any recursive traversal."""

import re
from collections.abc import Hashable, Mapping
from typing import Any

import yaml

from mcbert_ray.errors import McbertError, get_first_line

MAX_YAML_BYTES = 4_000_000  # also the maximum character count after aliases are expanded
MAX_NESTING_DEPTH = 32
MAX_VALUE_COUNT = 100_000
MAX_SCALAR_LENGTH = 4096
_MAX_INTEGER_BITS = 1024  # Python cannot format much larger integers for an error message
_CONTROL_CHARACTER_PATTERN = re.compile("[\0-\x08\n-\x1f\x85\u2028\u2029\ud800-\udfff]")
_DEPTH_ERROR_MESSAGE = f"values are nested more than {MAX_NESTING_DEPTH} levels deep; reduce the nesting"


class _ExperimentLoader(yaml.SafeLoader):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        # The constructors of scalars do not validate their input.
        except (ValueError, LookupError, AttributeError, OverflowError, TypeError):
            problem = f"cannot convert this {node.tag.rpartition(':')[2]}; put the value in quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        key_names = set()
        for key_node, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if (name := str(key_node.value)) in key_names:
                raise yaml.MarkedYAMLError(
                    problem=f"{name!r} is a duplicate key", problem_mark=key_node.start_mark
                )
            key_names.add(name)
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-5 as a string.
_ExperimentLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def parse_yaml(text: str | bytes, origin: str) -> Any:
    """Return the value of the single YAML document in `text`. Errors begin with `origin`."""
    if len(text) > MAX_YAML_BYTES:
        raise McbertError(f"{origin} is larger than {MAX_YAML_BYTES:,} bytes, the limit for an experiment")
    try:
        loader = _ExperimentLoader(text)
        if (root := loader.get_single_node()) is None:
            return None
        validate_raw_value(root, origin)  # before construction, which expands merge keys
        return loader.construct_document(root)
    except RecursionError:
        raise McbertError(f"{origin}: {_DEPTH_ERROR_MESSAGE}") from None
    except yaml.MarkedYAMLError as error:
        line_suffix = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise McbertError(f"{origin}{line_suffix}: this is not valid YAML: {error.problem}") from None
    except yaml.YAMLError as error:
        raise McbertError(f"{origin}: {get_first_line(error)}; save it as UTF-8") from None
    except (ValueError, OverflowError) as error:  # from the scanner, for an escape such as \U99999999
        raise McbertError(f"{origin}: this is not valid YAML: {get_first_line(error)}") from None


def validate_raw_value(root: Any, origin: str) -> None:
    """Raise if `root`, a YAML node or a Python value, exceeds a limit. An alias counts at each use."""
    stack, value_count, character_count = [(root, 0)], 1, 0
    while stack:
        value, depth = stack.pop()
        if depth > MAX_NESTING_DEPTH:
            raise McbertError(f"{origin}: {_DEPTH_ERROR_MESSAGE}")
        scalar = value.value if isinstance(value, yaml.ScalarNode) else value
        if scalar_error := _find_scalar_error(scalar):
            line_suffix = f", line {value.start_mark.line + 1}" if isinstance(value, yaml.Node) else ""
            raise McbertError(f"{origin}{line_suffix}: {scalar_error}")
        children = _list_children(value)
        value_count += len(children)
        character_count += len(scalar) if isinstance(scalar, str) else 0
        if value_count > MAX_VALUE_COUNT or character_count > MAX_YAML_BYTES:
            raise McbertError(
                f"{origin} has more than {MAX_VALUE_COUNT:,} values or {MAX_YAML_BYTES:,} characters "
                "with its aliases expanded; remove entries, or list files with a pattern"
            )
        stack += ((child, depth + 1) for child in children)


def _list_children(value: Any) -> list[Any]:
    if isinstance(value, yaml.MappingNode | Mapping):
        pairs = value.items() if isinstance(value, Mapping) else value.value
        return [child for pair in pairs for child in pair]
    if isinstance(value, yaml.SequenceNode):
        return list(value.value)
    return list(value) if isinstance(value, list | tuple) else []


def _find_scalar_error(value: Any) -> str | None:
    """Return an error message if `value` violates a limit, or else None.

    The message omits `value`, which may be a secret.
    """
    if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
        return f"an integer has {value.bit_length():,} bits, but the limit is {_MAX_INTEGER_BITS:,}; lower it"
    if isinstance(value, str) and len(value) > MAX_SCALAR_LENGTH:
        return f"a key or value has {len(value):,} characters, but the limit is {MAX_SCALAR_LENGTH:,}"
    if isinstance(value, str) and (match := _CONTROL_CHARACTER_PATTERN.search(value)):
        return f"a key or value contains the character {match[0]!r}; remove it"
    return None
