"""The tables of `shardwise plan`."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from shardwise.planning.candidates import Estimate
from shardwise.planning.layout import Layout
from shardwise.sharding.sizes import format_bytes

_WIDE = 160  # columns, for the tables that would be folded past reading in 80


def print_ranks(layout: Layout, whole_experts: bool) -> None:
    grid = layout.grid
    wanted = {"Replica": grid.dp > 1, "Stage": grid.pp > 1, "Layers": grid.pp > 1, "Experts": whole_experts}
    rows = [_rank_row(layout, rank) for rank in range(grid.ranks)]
    shown = [{title: cell for title, cell in row.items() if wanted.get(title, True)} for row in rows]
    _print(shown, _WIDE if any(wanted.values()) else None)


def print_estimates(estimates: Sequence[Estimate]) -> None:
    _print(list(map(_estimate_row, estimates)), _WIDE)


def _rank_row(layout: Layout, rank: int) -> dict[str, str]:
    model, (tp, pp, _), footprint = layout.description, layout.grid, layout.footprints[rank]
    replica, stage = divmod(rank // tp, pp)
    layers, held = layout.stages[stage].layers, layout.stages[stage].attributes[rank % tp]
    cached = [range(model.heads)] if layout.spread > 1 else held["heads"]
    routed = [run for index, run in zip(layers, held["experts"], strict=True) if model.layers[index].router]
    return {
        "Rank": str(rank),
        "Device": layout.devices[rank],
        "Replica": str(replica),
        "Stage": str(stage),
        "Layers": _span(layers[0], layers[-1]),
        "Heads": _lengths(held["heads"]),
        "KV\nheads": _lengths(map(model.kv_heads_read_by, cached)),
        "Experts": _lengths(routed or [range(0)]),
        "Inner": _lengths(held["inner"]),
        "Token\nids": str(len(held["words"]) if stage in (0, pp - 1) else 0),
        "Weights": format_bytes(footprint.weights),
        "Working\nmemory": format_bytes(footprint.working),
        "Cache a\ntoken": format_bytes(footprint.cache_per_token),
    }


def _estimate_row(estimate: Estimate) -> dict[str, str]:
    layout = estimate.layout
    outcome = {
        "Cache\ntokens": f"{estimate.cache_tokens:,}",
        "ms a token,\none request": f"{1000 * estimate.seconds_per_token:,.1f}",
        "Requests\nat once": f"{estimate.running:,}",
        "Tokens/s\nin all": f"{estimate.tokens_per_second:,.{0 if estimate.tokens_per_second >= 100 else 1}f}",
    }
    return {
        **{name: str(size) for name, size in layout.grid._asdict().items()},
        "Memory a\ndevice": format_bytes(max(each.weights + each.working for each in layout.footprints)),
        "Fits": "no" if estimate.obstacle else "yes",
        **(dict.fromkeys(outcome, "-") if estimate.obstacle else outcome),
    }


def _print(rows: Sequence[dict[str, str]], width: int | None) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in rows[0]:
        table.add_column(title, justify="right", overflow="fold")
    for row in rows:
        table.add_row(*row.values())
    Console(markup=False, highlight=False, emoji=False, soft_wrap=True, width=width).print(table)


def _lengths(runs: Iterable[range]) -> str:
    lengths = list(map(len, runs))
    return _span(min(lengths), max(lengths))


def _span(low: int, high: int) -> str:
    return str(low) if low == high else f"{low}-{high}"
