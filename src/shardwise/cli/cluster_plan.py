"""What `shardwise plan` prints for a described cluster."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from shardwise.backends.registry import FALLBACK
from shardwise.cli.cluster_flags import spelled
from shardwise.cli.flags import Keywords
from shardwise.cli.plan_tables import print_estimates
from shardwise.errors import InvalidArgument, check_integer
from shardwise.planning.candidates import Candidates, Estimate, Workload, recommend
from shardwise.planning.hardware import Hardware
from shardwise.planning.layout import ModelWeights
from shardwise.planning.model_config import ModelConfig
from shardwise.sharding.grid import Grid
from shardwise.sharding.sizes import format_bytes

_DEFAULT_BATCH, _DEFAULT_CONTEXT, _MOST_BATCH = 16, 2048, 1_000_000
# The estimate depends on these, so the recommendation repeats those that were given.
_REPEATED = (
    "expert_parallel cache_split shares dtype quantize kv_dtype max_context kv_cache_tokens state_slots "
    "memory_fraction draft "
    "draft_tokens attention config_overrides revision"
)


def show_cluster(
    model_config: ModelConfig,
    weights: tuple[ModelWeights, ModelWeights | None],
    hardware: Hardware,
    described: Mapping[str, Any],
    assumed: Mapping[str, Any],
    given: Keywords,
) -> None:
    """`weights` has the model and any draft, `described` the cluster's flags, and `given` the options."""
    options = model_config.options
    if options.backend == FALLBACK.name or options.all_reduce == "host":
        raise InvalidArgument("There is no estimate for --backend reference or --all-reduce host. Leave it out.")
    longest = options.max_context or weights[0].spec.context
    limit = "--max-context" if options.max_context else "the model's positions"
    defaults = {"batch": _DEFAULT_BATCH, "context": min(_DEFAULT_CONTEXT, longest)}
    workload = Workload(
        check_integer("--batch", described.get("batch", defaults["batch"]), 1, _MOST_BATCH),
        check_integer(f"--context, within {limit},", described.get("context", defaults["context"]), 1, longest),
    )
    if (options.kv_cache_tokens or workload.context) < workload.context:
        raise InvalidArgument(
            f"--kv-cache-tokens is {options.kv_cache_tokens}, less than a --context of {workload.context}."
        )
    candidates = Candidates(model_config, *weights, hardware, workload)
    if options.tp == "auto":
        estimates = candidates.search({name: given[name] for name in ("pp", "dp") if name in given})
    else:
        estimates = [candidates.estimate(Grid(int(options.tp), options.pp, options.dp))]

    memory = format_bytes(hardware.device_memory)
    print(
        f"{hardware.hosts} x {hardware.devices_per_host} {hardware.kind} devices of {memory}, "
        f"for a batch of {workload.batch:,} with {workload.context:,} tokens each."
    )
    if unstated := {**assumed, **{name: value for name, value in defaults.items() if name not in described}}:
        print(f"Assumed: {spelled(unstated)}")
    print_estimates(estimates)
    print("Memory is the fullest device's, before the cache. Cache tokens are a replica's. Times are estimates.")
    if options.draft:
        print("The times leave out the draft.")
    if best := recommend(estimates):
        _show_choice(best, estimates, candidates, given)
    else:
        _show_remedies(estimates[-1], candidates)


def _show_choice(best: Estimate, estimates: list[Estimate], candidates: Candidates, given: Keywords) -> None:
    print(f"{'Recommended' if len(estimates) > 1 else 'It fits'}: {_flags(best, candidates, given)}")
    if best.running < candidates.workload.batch:
        reason = "the cache holds" if best.is_short_of_cache else "the steps take"
        print(f"Only {best.running:,} requests run at once, since {reason} no more. The others wait.")
    quickest = min(estimates, key=lambda each: each.seconds_per_token)
    if quickest.seconds_per_token < best.seconds_per_token:
        print(f"Fastest for one request: {_flags(quickest, candidates, given)}")


def _show_remedies(last: Estimate, candidates: Candidates) -> None:
    print(f"It does not fit. With {last.layout.grid}: {last.obstacle}")
    remedies = list(candidates.remedies())
    options = candidates.model_config.options
    for changed, grid in remedies:
        flags: dict[str, Any] = grid.stated()
        flags |= {name: 1 for name in ("pp", "dp") if name not in flags and getattr(options, name) > 1}
        if changed.model.quantize != candidates.model.quantize:
            flags["quantize"] = changed.model.quantize
        if changed.hardware != candidates.hardware:
            flags["hosts"] = changed.hardware.hosts
        print(f"It would fit with: {spelled(flags)}{', and no --shares' * bool(options.shares)}")
    if not remedies:
        print("No fit was found with --quantize or with more such hosts. Try both, larger devices or a smaller cache.")


def _flags(estimate: Estimate, candidates: Candidates, given: Keywords) -> str:
    flags: dict[str, Any] = estimate.layout.grid.stated() | {"devices": candidates.hardware.kind}
    if estimate.hosts > 1 or "cluster" in given:
        flags["cluster"] = given.get("cluster", "ray")
    if estimate.cache_split:
        flags["cache_split"] = estimate.cache_split
    if estimate.enlarges_cache:
        flags["kv_cache_tokens"] = estimate.cache_tokens
    if estimate.state_slots:
        flags["state_slots"] = estimate.state_slots
    repeated = {name: _as_typed(given[name]) for name in _REPEATED.split() if name in given and name not in flags}
    return spelled(flags | repeated)


def _as_typed(value: Any) -> Any:
    if isinstance(value, list):
        return ",".join(f"{each:g}" for each in value)
    return value if value is True else shlex.quote(json.dumps(value) if isinstance(value, dict) else str(value))
