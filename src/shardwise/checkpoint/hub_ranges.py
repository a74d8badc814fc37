"""Downloading a byte range of a file on the hub."""

from typing import IO

from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from huggingface_hub.utils._http import http_stream_backoff

from shardwise.errors import ShardwiseError

_PARTIAL_CONTENT = 206
_ATTEMPTS = 3  # the library tries again until an answer starts, but not if it breaks off


class RangesRefused(ShardwiseError):
    """Some mirrors send only whole files."""


def download_range(url: str, token: str | bool | None, part: range, size: int, file: IO[bytes]) -> None:
    """`size` is the whole file's. The library's client drops the token when it is redirected to another server."""
    wanted = f"{part.start}-{part.stop - 1}"
    headers = build_hf_headers(token=token) | {"Range": f"bytes={wanted}", "Accept-Encoding": "identity"}
    cause: object = None
    for _ in range(_ATTEMPTS):
        has_started = False
        file.truncate(file.seek(0))
        try:
            with http_stream_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as answer:
                hf_raise_for_status(answer)
                stated = answer.status_code, answer.headers.get("Content-Range")
                if stated != (_PARTIAL_CONTENT, f"bytes {wanted}/{size}"):
                    raise RangesRefused(f"{url} was asked for the bytes {wanted}, and answered with others.")
                has_started = True
                file.writelines(answer.iter_bytes())
        except RangesRefused:
            raise
        except Exception as error:
            if has_started and isinstance(error, OSError):  # of the disk
                raise
            cause = error
            if not has_started:
                break
        else:
            if file.tell() == len(part):
                return
            cause = f"it sent {file.tell():,} bytes instead of {len(part):,}"
    raise ShardwiseError(f"The cache lacks a part of {url}, and the download failed: {cause}")
