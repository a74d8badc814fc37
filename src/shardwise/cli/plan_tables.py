"""The tables of `shardwise plan`."""

from collections.abc import Sequence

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
    _print(shown, _WIDE if any(wanted.values()) or layout.has_states else None)


def print_estimates(estimates: Sequence[Estimate]) -> None:
    _print(list(map(_estimate_row, estimates)), _WIDE)


def _rank_row(layout: Layout, rank: int) -> dict[str, str]:
    (tp, pp, _), footprint = layout.grid, layout.footprints[rank]
    replica, stage = divmod(rank // tp, pp)
    plan, layers = layout.stages[stage], layout.stages[stage].layers
    # Every stage has the whole model's columns, with a size from each of its own sublayers that has one.
    titles = [title for each in layout.plan.sublayers for title in each.spec.columns(each.shards[0], layout.sizing)]
    held = [each.spec.columns(each.shards[rank % tp], layout.sizing) for each in plan.sublayers]
    sizes = {title: [each[title] for each in held if title in each] or [0] for title in dict.fromkeys(titles)}
    return {
        "Rank": str(rank),
        "Device": layout.devices[rank],
        "Replica": str(replica),
        "Stage": str(stage),
        "Layers": _span(layers[0], layers[-1]),
        **{title: _span(min(each), max(each)) for title, each in sizes.items()},
        "Token\nids": str(len(plan.vocab_ranges[rank % tp]) if stage in (0, pp - 1) else 0),
        "Weights": format_bytes(footprint.weights),
        "Working\nmemory": format_bytes(footprint.working),
        "Cache a\ntoken": format_bytes(footprint.cache_per_token),
        **({"State a\nslot": format_bytes(footprint.state_per_slot)} if layout.has_states else {}),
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


def _span(low: int, high: int) -> str:
    return str(low) if low == high else f"{low}-{high}"
