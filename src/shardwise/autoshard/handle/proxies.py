"""References that cross between the caller and the ranks: the user's callbacks one way, and caches the other."""

from dataclasses import dataclass
from typing import Any

from shardwise.errors import ShardwiseError


@dataclass(eq=False)
class StaysInCaller:
    target: Any


class RemoteCache:
    """The ranks' caches of one call. Pass it to a later call of the same model; dropping it frees them."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"A cache stays on the ranks, so it has no {name} here. It can only be passed to a call.")

    def __reduce__(self) -> Any:
        raise ShardwiseError("A cache stays on the ranks of the model that made it, and cannot be copied or saved.")


def with_callbacks_kept(keywords: dict[str, Any], default_settings: Any) -> dict[str, Any]:
    """Marks the keywords of `generate` that must run in the caller."""
    kept = dict(keywords)
    settings = kept.get("generation_config") or default_settings
    if (seconds := kept.get("max_time", getattr(settings, "max_time", None))) is not None:  # ranks' clocks differ
        from transformers import MaxTimeCriteria, StoppingCriteriaList

        kept["stopping_criteria"] = StoppingCriteriaList(
            [*(kept.get("stopping_criteria") or ()), MaxTimeCriteria(seconds)]
        )
        kept["max_time"] = None
    for name in ("streamer", "prefix_allowed_tokens_fn"):
        if kept.get(name) is not None:
            kept[name] = StaysInCaller(kept[name])
    for name in ("logits_processor", "stopping_criteria"):
        if kept.get(name):
            kept[name] = type(kept[name])(each if _is_built_in(each) else StaysInCaller(each) for each in kept[name])
    return kept


def _is_built_in(value: object) -> bool:
    """These travel as they are, since `generate` lets one replace its own of the same class."""
    needs_caller = type(value).__name__.startswith(("MaxTime", "PrefixConstrained"))
    return type(value).__module__.startswith("transformers.") and not needs_caller
