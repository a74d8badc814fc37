"""`shardwise serve`."""

from importlib.util import find_spec
from typing import Annotated

from shardwise.cli.flags import ChatTemplate, Keywords, Model, flag
from shardwise.errors import InvalidArgument, ShardwiseError, install_advice
from shardwise.frontend.chat.template import read_template
from shardwise.frontend.cluster import torchrun_hosts
from shardwise.server import limits

_EXTRA = ("fastapi", "llguidance", "prometheus_client", "uvicorn")


def serve(
    model: Model,
    host: Annotated[
        str, flag("ADDRESS", "The address to listen on. There is no TLS, so use a proxy for any but loopback.")
    ] = "127.0.0.1",
    port: Annotated[int, flag("N", "The port to listen on. 0 picks a free one.", min=0, max=65535)] = 8000,
    api_key: Annotated[
        str | None, flag("TEXT", "A key that clients must send as a bearer token.", envvar="SHARDWISE_API_KEY")
    ] = None,
    allowed_host: Annotated[
        list[str] | None,
        flag("NAME", "A host name by which clients may reach the server, or * for any. Repeat the flag for each."),
    ] = None,
    served_model_name: Annotated[
        str | None, flag("NAME", "The model's name in the API. By default, MODEL as it was given.")
    ] = None,
    chat_template: ChatTemplate = None,
    max_queue: Annotated[
        int, flag("N", "The most sequences that may run or wait. Further requests get status 429.", min=1)
    ] = limits.QUEUE,
    *,
    options: Keywords,
) -> None:
    """Serve a model over HTTP, with an OpenAI-compatible API and a chat page.

    Example: shardwise serve HuggingFaceTB/SmolLM2-135M-Instruct --tp 2
    """
    if missing := [name for name in _EXTRA if not find_spec(name)]:
        raise ShardwiseError(f"serve needs {', '.join(missing)}. {install_advice('server')}")
    if api_key is not None and not api_key.strip():
        raise InvalidArgument("--api-key is empty.")
    if torchrun_hosts.count_hosts():
        torchrun_hosts.serve_unless_first(model)
    if torchrun_hosts.count_hosts() > 1:
        options = {"cluster": "torchrun"} | options
    from shardwise.server import host_check, runner
    from shardwise.server.fleet import Fleet
    from shardwise.server.model_entry import ModelEntry
    from shardwise.server.service import Service

    allowed_hosts = host_check.read_names(allowed_host or ())
    chat_template = chat_template and read_template(chat_template)
    with runner.listen(host, port) as listener:  # first, since loading can take minutes
        entry = ModelEntry(served_model_name or model, model, options, chat_template, max_queue)
        runner.serve(listener, Fleet([Service(entry)]), api_key, allowed_hosts, host)
