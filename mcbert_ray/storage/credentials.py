"""Reject URLs that contain credentials, before an error message or a stored record can expose one."""

import re
from collections.abc import Mapping

from mcbert_ray.errors import McbertError

_CREDENTIAL_PATTERN = re.compile(
    r"""
    ://[^/\s]*:\S*@                   # KEY:SECRET@host, where SECRET may contain a slash
    | (?<!hf)://[^/\s]*@              # TOKEN@host; hf://NAME@REVISION names a revision
    | ://hf_\w+@
    | ://[^?\s]*\?(\S*&)?[\w-]*(credential|key|key_?id|password|secret|sig|signature|token)=
    """,
    re.IGNORECASE | re.VERBOSE,
)


def validate_no_credentials(value: object, key: str = "") -> None:
    """Raise if `value` has a URL with credentials at any depth. The error names only the dotted `key`."""
    if isinstance(value, Mapping):
        for child_key, child in value.items():
            validate_no_credentials(child_key, key)
            validate_no_credentials(child, f"{key}.{child_key}" if key else str(child_key))
    elif isinstance(value, list | tuple):
        for child in value:
            validate_no_credentials(child, key)
    elif isinstance(value, str) and _CREDENTIAL_PATTERN.search(value):
        raise McbertError(
            f"{key}{': ' if key else ''}a URL contains credentials. Remove them from the URL, and set "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or HF_TOKEN, in the environment."
        )
