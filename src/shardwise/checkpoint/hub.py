"""A repository on the Hugging Face hub. Whenever the hub does not answer with files, its cache stands in at once."""

import os
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors

from shardwise.checkpoint.digests import PARTS_FOLDER
from shardwise.checkpoint.hub_ranges import RangesRefused
from shardwise.checkpoint.partial_file import PartialFile, written_whole
from shardwise.errors import InvalidArgument, ShardwiseError, explained

_PARALLEL_DOWNLOADS = 8
_USUAL_HEADER_BYTES = 16 << 10
_NOT_FOUND, _TOO_MANY_REQUESTS, _SERVER_ERROR = 404, 429, 500


class Repository:
    def __init__(
        self, name: str, revision: str | None, token: str | bool | None, cache_dir: str | os.PathLike[str] | None
    ) -> None:
        self.name = name
        self.options: dict[str, Any] = {"revision": revision, "token": token, "cache_dir": cache_dir}
        self.obstacle: str | None = None  # why the hub is asked no more
        self.obstacle_to_listing: str | None = None
        self._has_tried_listing = False
        self._absent: set[str] = set()
        self.unknown: set[str] = set()  # files that neither the hub nor the cache could tell about
        self._commit: str | None = None  # what the revision stands for on the hub
        self._was_cached: bool | None = None

    def find(self, filename: str) -> Path | None:
        """The file's place on disk, after downloading it if need be."""
        if self._needs_hub(filename):
            self._ask_about(filename)
        if self._needs_hub(filename):
            return self._download(filename)
        return self._from_cache(filename)

    def find_in_parts(self, filenames: Collection[str]) -> list[Path | PartialFile | None]:
        """Downloads only their first bytes. One is whole if the cache has it, or if the hub has it no other way."""
        with ThreadPool(_PARALLEL_DOWNLOADS) as threads:
            return threads.map(partial(self._find_in_parts, self.commit()), filenames, 1)

    def _find_in_parts(self, commit: str | None, filename: str) -> Path | PartialFile | None:
        if commit is None or self._cached(filename, commit) is not None:
            return self.find(filename)
        url, token = hub.hf_hub_url(self.name, filename, revision=commit), self.options["token"]
        record = self._root / PARTS_FOLDER / commit / filename
        if not record.is_file():
            if not (described := self._describe(url)):
                return self.find(filename)
            with written_whole(record) as file:
                file.write(described.encode())
        with explained(f"{record} is damaged. Delete it"):
            digest, size = record.read_text().split()
            found = PartialFile(record, str(self._root / PARTS_FOLDER / digest), int(size), url, token)
        if (self._root / "blobs" / digest).is_file() and (whole := self.find(filename)):  # from another commit
            return whole
        try:
            found.head(_USUAL_HEADER_BYTES)
        except RangesRefused:
            return self.find(filename)
        (self._root / "snapshots" / commit).mkdir(parents=True, exist_ok=True)  # shows that the cache can stand in
        return found

    def _describe(self, url: str) -> str | None:
        """A large file's SHA-256 and size."""
        if self.obstacle:
            return None
        try:
            found = hub.get_hf_file_metadata(url, token=self.options["token"], timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except errors.EntryNotFoundError:
            return None
        except Exception as error:
            if _is_absence(error):
                return None
            raise self._failure(error, url.rpartition("/")[2]) from error
        return f"{found.etag} {found.size}" if found.size and re.fullmatch("[0-9a-f]{64}", found.etag or "") else None

    def commit(self) -> str | None:
        """What the revision stands for on the hub, or without the hub, in the cache."""
        self.find("config.json")
        found = self._commit or ((snapshot := self.snapshot()) and snapshot.name)
        return found if found and re.fullmatch("[0-9a-f]{40}", found) else None

    def prefetch(self, filenames: Collection[str]) -> None:
        """Downloads several at a time."""
        missing, threads = list(filter(self._needs_hub, filenames)), ThreadPoolExecutor(_PARALLEL_DOWNLOADS)
        try:
            list(threads.map(self.find if self._commit is None else self._download, missing))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)  # so that an error or Ctrl-C shows at once

    def list_files(self) -> list[str]:
        """Without the hub, those in the cache."""
        if not self.obstacle:
            self._ask_about("config.json")  # the listing would retry for minutes
        if self.can_list():
            try:
                return hub.list_repo_files(self.name, revision=self.options["revision"], token=self.options["token"])
            except Exception as error:
                self.obstacle_to_listing = _cause_of(error)
        folders = [snapshot, self._root / PARTS_FOLDER / snapshot.name] if (snapshot := self.snapshot()) else []
        return sorted(
            {each.relative_to(top).as_posix() for top in folders for each in top.rglob("*") if each.is_file()}
        )

    def can_list(self) -> bool:
        """Listings have a lower rate limit than files. For a cached model, one request with no retries finds out."""
        if self._was_cached and not self.obstacle and not self._has_tried_listing:
            self._has_tried_listing = True
            try:
                named = {name: self.options[name] for name in ("revision", "token")}
                hub.model_info(self.name, timeout=constants.HF_HUB_ETAG_TIMEOUT, **named)
            except Exception as error:
                if (_status(error) or _SERVER_ERROR) >= _TOO_MANY_REQUESTS:  # a mirror may lack only this route
                    self.obstacle_to_listing = _cause_of(error)
        return not self.obstacle and not self.obstacle_to_listing

    def snapshot(self) -> Path | None:
        """The cache's folder for the revision."""
        root, revision = self._root, self.options["revision"] or "main"
        if (reference := root / "refs" / revision).is_file():
            revision = reference.read_text()
        return folder if (folder := root / "snapshots" / revision).is_dir() else None

    @property
    def _root(self) -> Path:
        cache = Path(self.options["cache_dir"] or constants.HF_HUB_CACHE).expanduser().absolute()
        return cache / f"models--{self.name.replace('/', '--')}"

    def _ask_about(self, filename: str) -> None:
        """One request with no retries. A download retries for each file that the cache lacks, optional ones too."""
        if self._was_cached is None:
            self._was_cached = self.snapshot() is not None
        try:
            url = hub.hf_hub_url(self.name, filename, revision=self.options["revision"])
            found = hub.get_hf_file_metadata(url, token=self.options["token"], timeout=constants.HF_HUB_ETAG_TIMEOUT)
            self._commit = found.commit_hash
        except Exception as error:
            if isinstance(error, errors.EntryNotFoundError):
                self._commit = _response(error).headers.get(constants.HUGGINGFACE_HEADER_X_REPO_COMMIT)
            elif _status(error) == _TOO_MANY_REQUESTS or (self._was_cached and not _is_absence(error)):
                self._give_up(error)  # with nothing cached, only the download's retries can help

    def _download(self, filename: str) -> Path | None:
        try:
            return Path(hub.hf_hub_download(self.name, filename, **self.options))
        except errors.EntryNotFoundError as error:
            cause = error.__cause__ or error
            if isinstance(error, errors.LocalEntryNotFoundError) and not _is_absence(cause):
                self._give_up(cause, filename)
                return self._from_cache(filename)
            self._absent.add(filename)
            return None
        except Exception as error:
            raise self._failure(error, filename) from error

    def _give_up(self, error: BaseException, filename: str = "its files") -> None:
        if not self._was_cached:
            raise self._failure(error, filename) from error
        self.obstacle = _cause_of(error)

    def _failure(self, error: BaseException, filename: str) -> ShardwiseError:
        return ShardwiseError(
            f"{self.name} is not a folder, {_cause_of(error)}, and the cache lacks {filename}. {error}"
        )

    def _from_cache(self, filename: str) -> Path | None:
        if (found := self._cached(filename, self.options["revision"])) is None and filename not in self._absent:
            self.unknown.add(filename)
        return Path(found) if isinstance(found, str) else None

    def _needs_hub(self, filename: str) -> bool:
        """Not if the cache knows the file, or its absence, at the hub's present commit."""
        if self.obstacle or filename in self._absent:
            return False
        found = self._cached(filename, self.options["revision"])
        return found is None or self._commit is None or found != self._cached(filename, self._commit)

    def _cached(self, filename: str, revision: str | None) -> object:
        """A path, a mark that the hub has no such file, or None."""
        with explained(f"{self.name} is neither a folder nor a hub name", InvalidArgument):
            cache_dir = Path(given).expanduser() if (given := self.options["cache_dir"]) else None
            return hub.try_to_load_from_cache(self.name, filename, cache_dir, revision)


def _response(error: BaseException) -> Any:
    return getattr(error, "response", None)


def _status(error: BaseException) -> int | None:
    return getattr(_response(error), "status_code", None)


def _is_absence(error: BaseException) -> bool:
    """Mirrors give a bare 404 for a file, without the hub's code that tells it from a repository or a revision."""
    return type(error) is errors.HfHubHTTPError and _status(error) == _NOT_FOUND


def _cause_of(error: BaseException) -> str:
    if _status(error) == _TOO_MANY_REQUESTS:
        return "the hub's rate limit is reached (429: wait a few minutes, or log in with `hf auth login`)"
    if isinstance(error, errors.GatedRepoError):
        return "the model is gated (accept its terms on the hub, and log in with `hf auth login` or give token)"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "the hub has no such repository (for a private one, log in with `hf auth login` or give token)"
    if isinstance(error, errors.RevisionNotFoundError):
        return "the hub has no such revision of it"
    if status := _status(error):
        return f"the hub answers with the error {status}"
    if isinstance(error, OSError) and error.errno and error.filename:  # such as a full disk
        return "the download cannot be written"
    return "the hub cannot be reached"
