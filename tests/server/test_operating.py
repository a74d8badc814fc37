"""What an operator sees and sets: the log, health, the environment, CORS and shutting down."""

import os
import re
import socket
import subprocess
import sys
from importlib import metadata

import openai
import pytest
import requests

from shardwise.errors import InvalidArgument
from shardwise.server.host_check import read_origins
from support.processes import eventually
from support.serving import KEY, serving

PAGE, SECRET = "https://app.example", "a private prompt"
RANKS_NEVER_START = """import os, sys, time
caller = os.getppid()
while "shardwise.worker" in sys.orig_argv and os.getppid() == caller:
    time.sleep(0.1)
"""


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "log"


@pytest.fixture(scope="module")
def keyless(endless_text_folder, log):
    own = {"ALLOWED_ORIGIN": f"{PAGE}/ http://b.example", "MAX_CONTEXT": "99999", "TP": "3", "MAX_QUEU": "1"}
    environment = os.environ | {f"SHARDWISE_SERVE_{name}": value for name, value in own.items()}
    with (
        log.open("w") as errors,
        serving(endless_text_folder, "--tp", "1", key=None, stderr=errors, env=environment) as server,
    ):
        yield server


def test_health_takes_head_and_the_version_needs_the_key(server):
    assert requests.head(f"{server.url}/health").status_code == 200
    assert server.fetch("/version") == (200, f'{{"version":"{metadata.version("shardwise")}"}}')
    assert server.fetch("/version", key="")[0] == 401


@pytest.mark.slow
def test_variables_stand_for_flags_that_are_not_given(keyless, log):
    assert keyless.client.models.retrieve("m").max_model_len == 99999 and len(keyless.rank_pids()) == 1
    assert "ignored. Use SHARDWISE_SERVE_MAX_QUEUE." in log.read_text()


@pytest.mark.slow
def test_each_request_gets_an_id_and_a_line_without_its_prompt(keyless, log):
    def line_of(pattern):
        assert eventually(lambda: re.search(pattern, log.read_text())), log.read_text()

    line_of(f"id={keyless.complete(SECRET)._request_id} .*path=/v1/completions model=m status=200")
    keyless.fetch("/v1/completions?key=private", {"prompt": SECRET, "model": SECRET}, **{"X-Request-Id": "mine-1"})
    line_of("id=mine-1 .* model=- status=404")
    keyless.fetch("/a%0Aforged", **{"X-Request-Id": "two words"})
    line_of(r"id=req_\w+ .*path=/a%0Aforged ")
    keyless.fetch("/v1/responses/resp_private")
    line_of("path=/v1/responses/resp_ID ")
    with keyless.complete(SECRET, max_tokens=90_000, stream=True):
        keyless.fetch("/health")
    line_of("model=m status=499")
    assert not re.search("private|/health", log.read_text())
    assert [keyless.metric("requests_total", model="m", status=each) for each in ("200", "499")] == [1, 1]


@pytest.mark.slow
def test_only_named_origins_may_call_from_a_page(keyless, server):
    def call(url, origin):
        asking = {"Origin": origin, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-a"}
        preflight = requests.options(f"{url}/v1/completions", headers=asking)
        answer = requests.post(f"{url}/v1/completions", json={"prompt": "a", "n": 0}, headers={"Origin": origin})
        return [(each.status_code, each.headers.get("access-control-allow-origin")) for each in (preflight, answer)]

    assert call(keyless.url, PAGE) == [(200, PAGE), (400, PAGE)]
    for other in ("http://app.example", f"{PAGE}:8443", f"{PAGE}.b.example", "null"):
        assert call(keyless.url, other) == [(400, None), (403, None)]
    assert call(server.url, PAGE) == [(401, None), (401, None)]
    deleting = {"Origin": PAGE, "Access-Control-Request-Method": "DELETE"}
    assert requests.options(f"{keyless.url}/v1/responses/resp_1", headers=deleting).status_code == 200


def test_origins_are_spelled_as_browsers_send_them():
    assert read_origins(["HTTPS://A.example:443/", "http://a:80", "http://a:443"]) == {
        "https://a.example",
        "http://a",
        "http://a:443",
    }
    for wrong in ("a.example", "https://a.example/chat", "https://*.example", "null"):
        with pytest.raises(InvalidArgument, match="--allowed-origin"):
            read_origins([wrong])


@pytest.mark.slow
@pytest.mark.fresh_processes
def test_health_answers_while_a_model_loads_and_sigterm_ends_that(text_folder, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(RANKS_NEVER_START)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    line = [sys.executable, "-m", "shardwise", "serve", text_folder, "--port", str(port), "--api-key", KEY]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert "Loading" in process.stderr.readline()
            answer = requests.get(f"http://127.0.0.1:{port}/health", timeout=30)
            assert (answer.status_code, answer.json()["error"]["code"]) == (503, "loading")
            process.terminate()
            assert process.wait(30) == 0 and not process.stdout.read()
        finally:
            process.kill()


@pytest.mark.exhaustive
@pytest.mark.fresh_processes
def test_the_drain_timeout_ends_a_stream_with_an_error(endless_text_folder):
    flags = "--drain-timeout", "1", "--log-level", "error"
    with serving(endless_text_folder, *flags, stderr=subprocess.PIPE) as server:
        with server.complete("a", max_tokens=900_000, stream=True) as stream:
            server.process.terminate()
            with pytest.raises(openai.APIError, match="closed"):
                list(stream)
        assert server.process.wait(30) == 0 and not re.search("INFO|Traceback", server.process.stderr.read())
