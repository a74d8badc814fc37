"""`shardwise plan`."""

from collections.abc import Iterable
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from shardwise.checkpoint.adapters.files import read_settings
from shardwise.cli.flags import Keywords, Model, ModelClass
from shardwise.decoder.planning import rows_held
from shardwise.errors import notice
from shardwise.ranks.host import Host
from shardwise.sharding.sizes import format_bytes
from shardwise.startup.blueprint import Blueprint
from shardwise.startup.budget import NotEnoughMemory
from shardwise.startup.layout import Layout
from shardwise.startup.options import Options


def plan(
    model: Model,
    model_class: ModelClass = None,
    as_json: Annotated[bool, typer.Option("--json", help="Write the plan that shardwise.load takes as plan=.")] = False,
    *,
    options: Keywords,
) -> None:
    """Show what each rank would hold, and its memory. No weights are downloaded."""
    blueprint = Blueprint(model, Options(**options), Host())
    if adapter := blueprint.options.adapter_source():
        read_settings(adapter)
        notice("The adapter is merged, so it adds no memory, unless it unties the output head from the embedding.")
    if blueprint.is_for_fast_decoder and model_class is None and not as_json:
        _show_decoder(model, blueprint)
        return
    blueprint.options.refuse_decoding("this is a plan for the model's own code, and not for the fast decoder")
    from shardwise.startup.module_layout import Planner, check_room, skeleton_from_config, warn_if_little_is_split

    skeleton = skeleton_from_config(blueprint, model_class)
    devices, found = Planner(skeleton.module, skeleton.int8, blueprint.options).lay_out(blueprint.site)
    warn_if_little_is_split(found)
    if as_json:
        print(found.to_json(), end="")
        return
    try:
        check_room(found.bytes_per_rank, devices, blueprint.free_memory)
    except NotEnoughMemory as error:
        print(f"{found}\n\nIt does not fit here. {error}")
    else:
        print(f"{found}\n\nThe weights fit here.")


def _show_decoder(model: str, blueprint: Blueprint) -> None:
    contents, draft = blueprint.expected_contents(), blueprint.read_draft()
    layout = blueprint.lay_out(contents, draft.expected_contents(contents) if draft else None)
    shape = layout.description
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(
        f"{model}: {blueprint.config.model_type} in {layout.dtype}, {len(shape.layers)} layers, {shape.heads} heads, "
        f"{shape.kv_heads} KV heads, inner width {shape.inner}, vocabulary {shape.vocabulary}"
    )
    if blueprint.dtype is None:
        console.print("The config states no dtype, so float32 is assumed. Give --dtype for another.")
    if (stored := getattr(blueprint.config, "quantization_config", None)) and not blueprint.options.quantize:
        console.print(
            f"The checkpoint is quantized ({stored['quant_method']}), but these sizes are of unquantized weights. "
            "Give --quantize with its width for an estimate."
        )
    console.print(_table(layout))
    console.print("Heads and inner units are per layer; where they don't divide, the ranks take turns at the rest.")
    if layout.draft:
        size = format_bytes(sum(each.weights for each in layout.draft.footprints))
        console.print(f"The sizes include the draft, whose weights take {size} in {layout.draft.dtype}.")
    try:
        cache = layout.fit_cache(blueprint.free_memory)
    except NotEnoughMemory as error:
        console.print(f"It does not fit here. {error}")
    else:
        size = format_bytes(cache.tokens * sum(each.cache_per_token for each in layout.footprints))
        console.print(f"It fits here, with a context of {cache.context} and a cache of {cache.tokens} tokens ({size}).")


def _table(layout: Layout) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    titles = (
        "Rank",
        "Device",
        "Heads",
        "KV\nheads",
        "Inner",
        "Token\nids",
        "Weights",
        "Working\nmemory",
        "Cache a\ntoken",
    )
    for title in titles:
        table.add_column(title, justify="right", overflow="fold")
    for rank, (held, footprint) in enumerate(zip(layout.plan.attributes, layout.footprints, strict=True)):
        words = rows_held(layout.plan, layout.description.embedding, rank)
        table.add_row(
            str(rank),
            layout.devices[rank],
            _lengths(held["heads"]),
            _lengths(map(layout.description.kv_heads_read_by, held["heads"])),
            _lengths(held["inner"]),
            str(len(words)),
            *map(format_bytes, (footprint.weights, footprint.working, footprint.cache_per_token)),
        )
    return table


def _lengths(runs: Iterable[range]) -> str:
    lengths = sorted(set(map(len, runs)))
    return str(lengths[0]) if len(lengths) == 1 else f"{lengths[0]}-{lengths[-1]}"
