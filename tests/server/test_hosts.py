"""Which names a server without a key answers to."""

from starlette.datastructures import Headers

from shardwise.server.api_error import ApiError
from shardwise.server.host_check import HostCheck, read_names
from support.serving import serving


def passes(check, host, origin=None):
    try:
        check(Headers({"host": host} | ({"origin": origin} if origin else {})))
    except ApiError:
        return False
    return True


def test_on_loopback_only_local_and_allowed_names_pass():
    check = HostCheck(read_names(["https://LLM.example:8443"]), checks_host=True)
    for host in ["localhost", "LOCALHOST.:80", "app.localhost:1", "127.0.0.2:8000", "[::1]:8000", "llm.example"]:
        assert passes(check, host) and passes(check, "localhost", f"http://{host}"), host
    for host in ["a.example", "localhost.a.example", "127.0.0.1.a.example", "notlocalhost", "192.0.2.1", "[", "*"]:
        assert not passes(check, host) and not passes(check, "localhost", f"https://{host}"), host
    assert not passes(check, "localhost", "null") and passes(check, "localhost", "vscode-webview://1")
    assert passes(HostCheck(read_names(["*"]), checks_host=True), "a.example", "http://b.example")


def test_on_other_addresses_any_host_passes_but_no_other_sites_page():
    check = HostCheck([], checks_host=False)
    assert passes(check, "box:8000") and passes(check, "box:8000", "http://box:8000")
    assert not passes(check, "box:8000", "http://a.example")


def test_a_server_without_a_key_refuses_another_sites_name(text_folder, server):
    site = {"Host": "other.example", "Origin": "http://other.example"}
    with serving(text_folder, "--allowed-host", "a.example", "--allowed-host", "b.example", key=None) as keyless:
        for path, body in [("/status", None), ("/", None), ("/v1/completions", {"prompt": "a"})]:
            status, text = keyless.fetch(path, body, **site)
            assert status == 403 and "--allowed-host" in text
            assert keyless.fetch(path, body, Origin=site["Origin"])[0] == 403
            for host in ("localhost", "a.example", "b.example"):
                assert keyless.fetch(path, body, Host=host, Origin=f"http://{host}")[0] == 200
        assert keyless.fetch("/v1/completions", {"prompt": "a"}, **{"Content-Type": "text/plain"})[0] == 400
    assert server.fetch("/status", **site)[0] == 200  # a page does not have the key
