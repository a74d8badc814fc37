"""`shardwise serve`."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from shardwise.cli.flags import Adapters, ChatTemplate, Keywords, flag, read_adapters
from shardwise.distributed.caller.spare_ranks import BRIEF_SPINS
from shardwise.errors import InvalidArgument, ShardwiseError, check_choice, install_advice
from shardwise.frontend.chat.template import read_template
from shardwise.frontend.cluster import torchrun_hosts
from shardwise.server import limits
from shardwise.server.config_file import read_entries
from shardwise.server.model_entry import ModelEntry
from shardwise.sharding.sizes import SIZE
from shardwise.system import share_heaps

_EXTRA = ("av", "fastapi", "llguidance", "prometheus_client", "python_multipart", "uvicorn")
_MODELS = 'One or more models, each on the Hugging Face Hub ("owner/name"), in a local folder or in a GGUF file.'


def serve(
    model: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL...", help=_MODELS, show_default=False, envvar="SHARDWISE_SERVE_MODEL"),
    ] = None,
    config: Annotated[Path | None, flag("FILE", "A TOML file of models, each with its own name and options.")] = None,
    max_memory: Annotated[
        str | None,
        flag("SIZE", "The most memory for all models, such as 8GB. They then load on demand, and the idlest leaves."),
    ] = None,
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
    allowed_origin: Annotated[
        list[str] | None,
        flag("URL", "An origin whose web pages may call the server (CORS), or * for any. Repeat the flag for each."),
    ] = None,
    served_model_name: Annotated[
        str | None, flag("NAME", "The model's name in the API. By default, MODEL as it was given.")
    ] = None,
    chat_template: ChatTemplate = None,
    adapters: Adapters = None,
    max_queue: Annotated[
        int, flag("N", "The most sequences that may run or wait for a model. Further requests get status 429.", min=1)
    ] = limits.QUEUE,
    log_level: Annotated[str, flag("LEVEL", "debug, info (a line for each request), warning or error.")] = "info",
    drain_timeout: Annotated[
        int | None,
        flag("SECONDS", "How long running requests may go on after SIGTERM. By default, until they end.", min=0),
    ] = None,
    *,
    options: Keywords,
) -> None:
    """Serve one or more models over HTTP, with an OpenAI-compatible API and a chat page.

    Each flag can also be set in the environment: SHARDWISE_SERVE_MAX_QUEUE stands for --max-queue.

    Example: shardwise serve HuggingFaceTB/SmolLM2-135M-Instruct --tp 2
    """
    require_server_extra("serve")
    if api_key is not None and not api_key.strip():
        raise InvalidArgument("--api-key is empty.")
    if "*" in (allowed_origin or ()) and api_key is None:
        raise InvalidArgument("--allowed-origin * needs --api-key, or every site that you visit could use the server.")
    level = check_choice("--log-level", log_level.lower(), ("debug", "info", "warning", "error"))
    limit = None if max_memory is None else int(SIZE.read("--max-memory", max_memory))
    if torchrun_hosts.count_hosts() > 1:
        options = {"cluster": "torchrun"} | options
    template = chat_template and read_template(chat_template)
    flags = ModelEntry(served_model_name or "", "", options, template, max_queue, read_adapters(adapters or ()))
    entries = read_entries(model or (), config, flags)
    if limit and any("cluster" in each.options for each in entries):
        raise InvalidArgument("--max-memory counts the memory of one host, so it cannot go with a cluster.")
    if len(entries) > 1:  # before torch is imported, here and in the ranks
        os.environ.update({**BRIEF_SPINS, **os.environ})
    share_heaps()
    if torchrun_hosts.count_hosts():
        torchrun_hosts.serve_unless_first(entries[0].model)
    from shardwise.server import host_check, runner
    from shardwise.server.fleet import Fleet

    hosts, origins = host_check.read_names(allowed_host or ()), host_check.read_origins(allowed_origin or ())
    runner.configure_logging(level)
    with runner.listen(host, port) as listener:
        runner.serve(listener, Fleet(entries, limit), runner.Access(api_key, hosts, origins), host, drain_timeout)


def require_server_extra(purpose: str) -> None:
    if missing := [name for name in _EXTRA if not find_spec(name)]:
        raise ShardwiseError(f"{purpose} needs {', '.join(missing)}. {install_advice('server')}")
