"""The flags that commands take in groups. One that stands for a Python option has its name."""

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from shardwise.errors import InvalidArgument, explained

Model = Annotated[str, typer.Argument(help="A hub name or a folder.", show_default=False)]
ModelClass = Annotated[
    str | None, typer.Option(help="A transformers class, in place of the one that the config names.")
]
ChatTemplate = Annotated[str | None, typer.Option(help="A Jinja file, or a template, in place of the model's.")]
Keywords = dict[str, Any]


def spelling(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Flag:
    name: str
    kind: Any
    help: str
    parse: Callable[[Any], Any] = lambda value: value

    def parameter(self, panel: str) -> inspect.Parameter:
        option = typer.Option(spelling(self.name), help=self.help, rich_help_panel=panel, show_default=False)
        annotation = Annotated[self.kind | None, option]  # type: ignore[name-defined]
        return inspect.Parameter(self.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

    def read(self, value: Any) -> Any:
        with explained(f"{spelling(self.name)} cannot be {value!r}", InvalidArgument):
            return self.parse(value)


def _list_of(kind: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [kind(item.strip()) for item in text.split(",")]


def _logit_bias(text: str) -> dict[int, Any]:
    return {int(token): bias for token, bias in json.loads(text).items()}


def _early_stopping(text: str) -> bool | str:
    return {"true": True, "false": False}.get(text.lower(), text)


_GROUPS = {
    "described": [
        Flag("hosts", int, "Plan for this many hosts, and not for this machine."),
        Flag("devices_per_host", int, "GPUs, or on CPUs the NUMA nodes."),
        Flag("device_memory", str, "Of each device, such as 80GB or 80GiB."),
        Flag("memory_bandwidth", str, "Of each device, such as 3.35TB/s."),
        Flag("flops", str, "A device's peak, such as 989TFLOP/s."),
        Flag("link_bandwidth", str, "Within a host, one way, such as 450GB/s."),
        Flag("link_latency", str, "Within a host, one way, such as 3us."),
        Flag("network_bandwidth", str, "Of each host, one way, such as 400Gb/s."),
        Flag("network_latency", str, "Between hosts, one way, such as 10us."),
        Flag("batch", int, "Requests at once, over all replicas."),
        Flag("context", int, "The tokens that each request has."),
    ],
    "options": [
        Flag(
            "tp", str, "The ranks that share each layer, or auto.", lambda text: text if text == "auto" else int(text)
        ),
        Flag("pp", int, "Pipeline stages, each with tp ranks."),
        Flag("dp", int, "Replicas, among which the requests are divided."),
        Flag("cluster", str, "ray or torchrun, to run on several hosts."),
        Flag("expert_parallel", bool, "Give each rank whole experts."),
        Flag("cache_split", str, "auto, heads or positions."),
        Flag("devices", str, "auto, cpu, cuda, xla or cuda:0,cuda:1.", lambda t: _list_of(str)(t) if "," in t else t),
        Flag("shares", str, "Each rank's relative part of the model, such as 3,1.", _list_of(float)),
        Flag("dtype", str, "float32, bfloat16 or float16. By default, the checkpoint's."),
        Flag("quantize", str, "int8, int4 or fp8: round the weights while they are loaded."),
        Flag("kv_dtype", str, "int8, fp8 or a dtype, for the cache alone."),
        Flag("threads", int, "Compute threads for each rank."),
        Flag("timeout", float, "Seconds without progress before a rank counts as stuck (120)."),
        Flag("backend", str, "cpu (native kernels), cuda (Triton kernels), xla or reference (plain PyTorch)."),
        Flag("all_reduce", str, "How GPUs sum: nccl (the default), symmetric or host."),
        Flag("buckets", str, 'XLA: the sizes to compile for, as JSON such as {"context": [256, 2048]}.', json.loads),
        Flag("warmup", bool, "XLA: compile for all the buckets at the start."),
        Flag("dump_programs", str, "XLA: a folder for the text of each program."),
        Flag("max_context", int, "The longest prompt plus output, in tokens."),
        Flag("kv_cache_tokens", int, "The size of the cache."),
        Flag("memory_fraction", float, "How much of the free memory may be used (0.9)."),
        Flag("config_overrides", str, "A JSON object of values that replace config.json's.", json.loads),
        Flag("tokenizer", str, "The name or folder of another tokenizer."),
        Flag("adapter", str, "The name or folder of a PEFT adapter."),
        Flag("draft", str, "ngram, or the name or folder of a smaller model or an EAGLE head."),
        Flag("draft_tokens", str, "The most tokens to guess, or a tree as JSON from node to children.", json.loads),
        Flag("attention", str, 'A sparse pattern as JSON, such as {"window": 512}.', json.loads),
        Flag("revision", str, "A branch, tag or commit on the hub."),
        Flag("subfolder", str, "A folder inside the model's repository."),
        Flag("token", str, "A hub token. HF_TOKEN keeps it out of the process list."),
        Flag("cache_dir", str, "Where downloads go."),
        Flag("trust_remote_code", bool, "Allow the model's own code to run."),
        Flag("random_weights", bool, "Use random weights, and fetch none."),
    ],
    "sampling": [
        Flag("max_tokens", int, "The most new tokens. By default, the rest of the context."),
        Flag("min_tokens", int, "Don't stop before this many."),
        Flag("temperature", float, "0 is greedy. By default, the model's setting."),
        Flag("top_k", int, "Sample from this many likeliest tokens."),
        Flag("top_p", float, "Sample from the likeliest tokens that add up to this."),
        Flag("min_p", float, "Leave out tokens less likely than this share of the likeliest."),
        Flag("seed", int, "Makes sampling repeatable."),
        Flag("stop", list[str], "Stop before this text. May be repeated."),
        Flag("stop_token_ids", str, "Stop at any of these ids, such as 2,7.", _list_of(int)),
        Flag("ignore_eos", bool, "Don't stop at the end-of-sequence token."),
        Flag("logit_bias", str, "A JSON object from token id to bias.", _logit_bias),
        Flag("repetition_penalty", float, "Above 1, discourages tokens of the prompt and the output."),
        Flag("no_repeat_ngram_size", int, "No run of this many tokens comes twice. 0 is off."),
        Flag("presence_penalty", float, "Subtracted from tokens that the output has."),
        Flag("frequency_penalty", float, "Subtracted for each time that the output has a token."),
        Flag("json_schema", str, "A JSON schema that the output must follow."),
        Flag("regex", str, "A regular expression that the output must match."),
        Flag("choice", list[str], "One of the texts that the output may be. Repeat it for each."),
        Flag("num_beams", int, "Search with this many beams. The text comes at the end."),
        Flag("length_penalty", float, "A beam's score is divided by its length to this power (1)."),
        Flag("early_stopping", str, "When beam search ends: true, false or never.", _early_stopping),
    ],
}
_OF_FILES = "config_overrides revision subfolder token cache_dir trust_remote_code"
_OF_WEIGHTS = f"{_OF_FILES} dtype quantize tokenizer adapter random_weights"
_GROUPS["weights"] = [flag for flag in _GROUPS["options"] if flag.name in _OF_WEIGHTS.split()]
_OF_TRAINING = f"{_OF_FILES} devices threads all_reduce"
_GROUPS["loading"] = [flag for flag in _GROUPS["options"] if flag.name in _OF_TRAINING.split()]
_PANELS = {
    "described": "A described cluster",
    "options": "Model and ranks",
    "loading": "Model and ranks",
    "weights": "Model",
    "sampling": "Sampling",
}


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces each parameter that is named after a group by that group's flags, and passes it those given."""
    own = dict(inspect.signature(command).parameters)
    groups = {name: flags for name, flags in _GROUPS.items() if own.pop(name, None)}

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        for name, flags in groups.items():
            values = [(flag, arguments.pop(flag.name)) for flag in flags]
            arguments[name] = {flag.name: flag.read(value) for flag, value in values if value is not None}
        command(**arguments)

    added = [flag.parameter(_PANELS[name]) for name, flags in groups.items() for flag in flags]
    run.__signature__ = inspect.Signature([*own.values(), *added])  # type: ignore[attr-defined]
    return run
