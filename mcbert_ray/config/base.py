"""The base class and the field types that the sections of the experiment file share."""

import codecs
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    model_validator,
)

from mcbert_ray.errors import format_suggestion
from mcbert_ray.storage.path import StoragePath

MAX_NAME_BYTES = 200  # file systems allow 255 bytes, and directory names add a seed and a budget
MAX_INTEGER = 10**15  # every integer up to this limit is exact in fp64
MAX_FLOAT = 1e30  # every value up to this limit is finite in fp32
MAX_BATCH_SIZE = 1_000_000
STORED_CONTEXT = {"is_stored": True}


def is_stored(info: ValidationInfo) -> bool:
    """Return whether `info` has `STORED_CONTEXT`, which disables the path checks and the current limits."""
    return bool(info.context == STORED_CONTEXT)


class BaseConfig(BaseModel):
    """An immutable section of the experiment file, which rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    # Keys that affect the speed or the amount of work, but never the content of a completed artifact.
    runtime_only_fields: ClassVar[set[str]] = set()

    def to_settings_record(self) -> dict[str, Any]:
        """Return the JSON values that must stay unchanged when a run resumes."""
        return self.model_dump(mode="json", exclude=self.runtime_only_fields)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, raw_values: Any) -> Any:
        for key in raw_values if isinstance(raw_values, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'; {format_suggestion(str(key), cls.model_fields)}")
        return raw_values


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


def _validate_directory_name(name: str, info: ValidationInfo) -> str:
    if not name.strip() or name.startswith(".") or not name.isprintable() or set(name) & set("/\\"):
        raise ValueError(
            f"{name!r} is used as a directory name, so it must be printable and not blank, "
            "with no slash and no leading dot"
        )
    if (byte_count := len(name.encode())) > MAX_NAME_BYTES and not is_stored(info):
        raise ValueError(
            f"{name[:40]!r}... has {byte_count} bytes, but the limit is {MAX_NAME_BYTES}; shorten the name"
        )
    return name


def limit_value(max_value: float) -> AfterValidator:
    """Return a validator that rejects numbers above `max_value`."""

    def validate_value(value: float, info: ValidationInfo) -> float:
        if value > max_value and not is_stored(info):
            raise ValueError(f"is {value:,}, but the limit is {max_value:,}; lower it")
        return value

    return AfterValidator(validate_value)


def limit_length(max_length: int) -> AfterValidator:
    """Return a validator that rejects lists with more than `max_length` entries."""

    def validate_length(entries: list[Any], info: ValidationInfo) -> list[Any]:
        if len(entries) > max_length and not is_stored(info):
            raise ValueError(f"has {len(entries):,} entries, but the limit is {max_length:,}; remove entries")
        return entries

    return AfterValidator(validate_length)


def _normalize_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(f"unknown encoding '{name}'; use a name such as utf-8, cp1252 or utf-16") from None
    return codecs.lookup(name).name


def _resolve_path(path_or_uri: str, info: ValidationInfo) -> str:
    return path_or_uri if "://" in path_or_uri or is_stored(info) else str(StoragePath.parse(path_or_uri))


def _resolve_model_source(source: str, info: ValidationInfo) -> str:
    """Return the absolute path of `source` if it exists locally, or else `source` as a Hub id."""
    if is_stored(info):
        return source
    path = StoragePath.parse(source)
    if path.is_local and path.exists():
        return str(path)
    if source.startswith(("/", ".", "~")) or source.endswith("/"):
        raise ValueError(f"{path} does not exist; use a directory or a Hub id")
    return source


OneOrMore = BeforeValidator(_wrap_in_list)
_NOT_BOOLEAN = BeforeValidator(_reject_boolean)
PositiveInt = Annotated[int, _NOT_BOOLEAN, Field(gt=0), limit_value(MAX_INTEGER)]
PositiveFloat = Annotated[float, _NOT_BOOLEAN, Field(gt=0), limit_value(MAX_FLOAT)]
NonNegativeInt = Annotated[int, _NOT_BOOLEAN, Field(ge=0), limit_value(MAX_INTEGER)]
NonNegativeFloat = Annotated[float, _NOT_BOOLEAN, Field(ge=0), limit_value(MAX_FLOAT)]
BatchSize = Annotated[PositiveInt, limit_value(MAX_BATCH_SIZE)]
Encoding = Annotated[str, AfterValidator(_normalize_encoding)]
DirectoryName = Annotated[str, AfterValidator(_validate_directory_name)]
Precision = Literal["auto", "fp16", "bf16", "fp32"]
# A local path is made absolute, since workers have a different working directory.
PathOrUri = Annotated[str, AfterValidator(_resolve_path)]
DirectoryOrHubId = Annotated[str, AfterValidator(_resolve_model_source)]
