"""A stand-in for the Hugging Face hub on loopback, which serves folders as repositories."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

_FILE = re.compile(r"(/datasets)?/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<path>.+)")
_API = re.compile(r"/api/(?P<kind>models|datasets)/(?P<repo>[^/]+/[^/]+)(?P<tree>/tree/[^/]+/?(?P<path>.*))?.*")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.commit = {}, "a" * 40
        self.failure = None  # a status, and the hub's code for it
        self.api_failure = None  # the same, while files are still served
        self.is_mirror = False  # which has no codes for errors
        self.requests, self.sent = [], 0  # the bytes of all bodies
        self.has_ranges = True
        self.storage = None  # another hub, to which downloads are redirected
        self.breaks_off = lambda part: False  # whether only half of that range arrives
        self.tokens, self.revisions = set(), set()  # of the requests, and of the downloads
        self.counting = threading.Lock()
        self.before_download = lambda path: None


class _Handler(BaseHTTPRequestHandler):
    commit = None  # if the request names one

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        hub, address = self.server, unquote(urlparse(self.path).path)
        hub.requests.append((self.command, address))
        hub.tokens.add(self.headers["Authorization"])
        found = _API.fullmatch(address) or _FILE.fullmatch(address)
        if hub.api_failure and address.startswith("/api/"):
            return self._answer(*hub.api_failure)
        if hub.failure or not found or found["repo"] not in hub.repos:
            return self._answer(*hub.failure or (401, "RepoNotFound"))
        folder = hub.repos[found["repo"]]
        names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        if found.re is _API and not found["tree"]:
            info = {"id": found["repo"], "sha": hub.commit, "siblings": [{"rfilename": name} for name in names]}
            return self._answer(200, body=json.dumps(info).encode())
        if not (path := folder / found["path"]).exists():
            return self._answer(404, None if hub.is_mirror else "EntryNotFound")
        if found.re is _API and found["kind"] == "datasets":
            listed = path.rglob("*") if "recursive=true" in self.path.lower() else path.glob("*")
            return self._answer(200, body=json.dumps([_entry(each, folder) for each in listed]).encode())
        if found.re is _API:
            listed = [name for name in names if name.startswith(found["path"])]
            entries = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in listed]
            return self._answer(200, body=json.dumps(entries).encode())
        self.commit = found["revision"] if re.fullmatch("[0-9a-f]{40}", found["revision"]) else None
        if self.command == "GET":
            hub.before_download(found["path"])
            hub.revisions.add((found["path"], found["revision"]))
        if hub.has_ranges and (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            return self._answer_with_part(path, range(int(wanted[1]), int(wanted[2]) + 1))
        return self._answer(200, body=path.read_bytes())

    do_HEAD = do_GET

    def _answer_with_part(self, path, part):
        hub = self.server
        if hub.storage:
            headers, body = {"Location": hub.storage.url + self.path, "Content-Length": 0}, b""
        else:
            stated = f"bytes {part.start}-{part.stop - 1}/{path.stat().st_size}"
            headers = {"Content-Range": stated, "Content-Length": len(part)}
            with path.open("rb") as file:
                file.seek(part.start)
                body = file.read(len(part) // 2 if hub.breaks_off(part) else len(part))
        self._send(302 if hub.storage else 206, headers, body)

    def _answer(self, status, code=None, body=b""):
        headers = {"X-Repo-Commit": self.commit or self.server.commit, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
        self._send(status, headers | {"Content-Length": len(body), "X-Error-Code": code or ""}, body)

    def _send(self, status, headers, body):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with self.server.counting:
                self.server.sent += len(body)
            self.wfile.write(body)


def _entry(path, folder):
    kind = "directory" if path.is_dir() else "file"
    return {"type": kind, "path": path.relative_to(folder).as_posix(), "size": path.stat().st_size, "oid": "0"}


@contextmanager
def running_hub(monkeypatch, cache):
    from huggingface_hub import constants
    from transformers.utils import hub as of_transformers

    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        if hasattr(of_transformers, "hf_api"):  # first, or it would be made with this endpoint and keep it
            monkeypatch.setattr(of_transformers.hf_api(), "endpoint", hub.url)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
        try:
            yield hub
        finally:
            hub.shutdown()
