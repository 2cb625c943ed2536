"""Files on the Hugging Face Hub."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mcbert_ray.errors import McbertError, get_first_line
from mcbert_ray.storage.path import StoragePath

HUB_SCHEME = "hf"


class HubError(McbertError):
    """A path on the Hub does not exist, or the Hub is unreachable."""


@contextmanager
def open_hub_filesystem(path: StoragePath) -> Iterator[Any]:
    """Yield the Hub's fsspec file system. An error in the block becomes a `HubError` that names `path`."""
    from huggingface_hub import HfFileSystem

    try:
        yield HfFileSystem()
    except McbertError:
        raise
    except Exception as error:  # the Hub's client raises both Hub exceptions and HTTP library exceptions
        raise HubError(
            f"cannot read {path}: {get_first_line(error)}; "
            "check the path (hf://datasets/OWNER/NAME/...), the network and HF_TOKEN"
        ) from error


def download_snapshot(repository: str, patterns: Iterable[str]) -> Path:
    """Download the files of the model `repository` that match `patterns`, and return their directory."""
    import huggingface_hub.utils

    huggingface_hub.utils.disable_progress_bars()  # type: ignore[attr-defined]
    return Path(huggingface_hub.snapshot_download(repository, allow_patterns=list(patterns)))
