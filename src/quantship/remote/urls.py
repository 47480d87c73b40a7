"""URLs as fsspec file systems, and their failures in our terms."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from quantship.errors import Problem, QuantshipError, TransientError, refusal

HUB = "hf://"
_CREDENTIALS = (
    "Check the name, and the credentials in the environment: HF_TOKEN for the hub, or "
    "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL for S3."
)


def is_url(text: object) -> bool:
    return isinstance(text, str) and bool(re.match(r"[a-z][a-z0-9]+://", text))


def file_system(url: str) -> tuple[Any, str]:
    """With no cached listings, since others write there too."""
    import fsspec

    scheme = url.partition("://")[0]
    try:
        with remote_errors(url, passing=(ImportError, ValueError)):
            system, path = fsspec.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        remedy = "Install `quantship[s3]`." if scheme == "s3" else f"fsspec says: {error}"
        raise refusal(f"nothing that is installed can open {scheme}://", url, remedy) from None
    return system, path.rstrip("/")


@contextmanager
def remote_errors(place: str, passing: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Each storage library has its own exceptions, so all but a clear no are taken as transient."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (QuantshipError, *passing)):
            raise
        if isinstance(error, OSError) and error.errno and error.filename:
            raise  # of a local file
        status = getattr(getattr(error, "response", None), "status_code", None)
        said = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        if isinstance(error, FileNotFoundError) or status == 404:
            raise refusal("it does not exist, or is hidden from you", place, _CREDENTIALS) from None
        if isinstance(error, PermissionError) or status in (401, 403) or "Credentials" in said:
            raise refusal(f"access was denied ({said})", place, _CREDENTIALS) from None
        cause = f"the transfer failed ({said})"
        raise TransientError(Problem(cause, place, "Check the network.")) from error
