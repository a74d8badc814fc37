"""The public `Plan`, and the forms in which `plan=` takes one."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from shardwise.errors import InvalidArgument, explained
from shardwise.sharding import plan_json
from shardwise.sharding.module_plan import ModulePlan


@dataclass(frozen=True, repr=False)
class Plan:
    """How a model's weights are sharded across ranks.

    Get one from `shardwise.plan`, from a loaded model's `.plan`, or from `Plan.from_json`. Printing it shows which
    matrices are sharded, which are replicated on every rank, and why. Pass it to `load` or `parallelize` as `plan=` to
    skip the search for one.

    Example:
        ```python
        plan = shardwise.plan("google-t5/t5-small", tp=2)
        print(plan)
        ```
    """

    _plan: ModulePlan

    @classmethod
    def from_json(cls, text: str | bytes) -> "Plan":
        """Reads a plan that `to_json` wrote, perhaps edited by hand.

        Args:
            text: The JSON document.

        Raises:
            ValueError: If the text is not a plan. Whether it fits a model is checked when the model is loaded.
        """
        return cls(plan_json.read(text))

    def to_json(self) -> str:
        """Returns the plan as JSON, with one line for each weight so that it is easy to edit."""
        return plan_json.write(self._plan)

    @property
    def tp(self) -> int:
        """The number of tensor-parallel ranks that the plan is for."""
        return self._plan.tp

    @property
    def sharded_fraction(self) -> float:
        """How much of the repeated layers' matrices is sharded and not replicated, by bytes, from 0 to 1."""
        return self._plan.sharded_fraction

    @property
    def bytes_per_rank(self) -> list[int]:
        """The bytes of weights that each rank holds."""
        return self._plan.bytes_per_rank

    def __repr__(self) -> str:
        return "\n".join(self._plan.summary())


def read_plan(given: object) -> ModulePlan:
    if isinstance(given, Plan):
        return given._plan
    if isinstance(given, dict):
        return plan_json.read(json.dumps(given))
    if isinstance(given, str) and given.lstrip().startswith("{"):
        return plan_json.read(given)
    if not isinstance(given, str | os.PathLike):
        raise InvalidArgument(f"plan must be a Plan, its JSON as text or as a dict, or a file's path, not {given!r}.")
    with explained(f"The plan {given} cannot be read", InvalidArgument):
        return plan_json.read(Path(given).read_bytes())
