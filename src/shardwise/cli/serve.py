"""`shardwise serve`."""

from functools import partial
from importlib.util import find_spec
from typing import Annotated

import typer

from shardwise.cli.flags import ChatTemplate, Keywords, Model
from shardwise.errors import InvalidArgument, ShardwiseError, install_advice
from shardwise.frontend.cluster import torchrun_hosts
from shardwise.server import limits

_EXTRA = ("fastapi", "llguidance", "prometheus_client", "uvicorn")


def serve(
    model: Model,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[str | None, typer.Option(envvar="SHARDWISE_API_KEY", help="Clients must send it.")] = None,
    allowed_host: Annotated[
        list[str] | None, typer.Option(help="A name by which clients or web pages may reach the server. It may repeat.")
    ] = None,
    served_model_name: Annotated[str | None, typer.Option(help="What clients call the model.")] = None,
    chat_template: ChatTemplate = None,
    max_queue: Annotated[int, typer.Option(min=1, help="The most sequences running or waiting.")] = limits.QUEUE,
    *,
    options: Keywords,
) -> None:
    """Serve a model with OpenAI's API, and a chat page."""
    if missing := [name for name in _EXTRA if not find_spec(name)]:
        raise ShardwiseError(f"serve needs {', '.join(missing)}. {install_advice('server')}")
    if api_key is not None and not api_key.strip():
        raise InvalidArgument("--api-key is empty.")
    if torchrun_hosts.count_hosts():
        torchrun_hosts.serve_unless_first(model)
    if torchrun_hosts.count_hosts() > 1:
        options = {"cluster": "torchrun"} | options
    from shardwise.frontend.chat.template import read_template
    from shardwise.frontend.model_identity import SameModelLoader
    from shardwise.server import host_check, runner
    from shardwise.server.service import Service

    allowed_hosts = host_check.read_names(allowed_host or ())
    chat_template = chat_template and read_template(chat_template)
    with runner.listen(host, port) as listener:  # first, since loading can take minutes
        load = SameModelLoader(partial(runner.load_model, model, chat_template), model, options)
        service = Service(
            served_model_name or model, load, max_queue, has_fixed_hosts=options.get("cluster") == "torchrun"
        )
        runner.serve(listener, service, api_key, allowed_hosts, host)
