"""A plan's JSON, with one line for each weight so that it can be edited by hand."""

import json
from collections.abc import Collection
from dataclasses import asdict
from typing import Any, get_args

from shardwise.errors import InvalidArgument, check_choice, check_integer, explained
from shardwise.sharding.module_plan import ModulePlan
from shardwise.sharding.ranges import Ranges
from shardwise.sharding.regions import Quantization, Region, Split, Style, Weight

VERSION = 1


def write(plan: ModulePlan) -> str:
    def region_fields(region: Region) -> dict[str, Any]:
        splits = {
            name: vars(split) if split.ranges else {"style": split.style} for name, split in region.weights.items()
        }
        return {key: value for key, value in vars(region).items() if value} | {"weights": splits}

    def weight_fields(weight: Weight) -> dict[str, Any]:
        return {key: value for key, value in asdict(weight).items() if key != "quantization" or value is not None}

    head = {"version": VERSION, "model": plan.model, "tp": plan.tp}
    sections = [f'  "{key}": {json.dumps(value)}' for key, value in head.items()]
    sections += [
        f'  "regions": {_indented({name: region_fields(each) for name, each in plan.regions.items()}, 3)}',
        f'  "reasons": {_indented(plan.reasons, 1)}',
        f'  "tensors": {_indented({name: weight_fields(each) for name, each in plan.weights.items()}, 1)}',
    ]
    return "{\n" + ",\n".join(sections) + "\n}\n"


def read(text: str | bytes) -> ModulePlan:
    with explained("The plan is not valid JSON", InvalidArgument):
        document = json.loads(text)
    with explained("The plan is not in the format that Plan.to_json writes", InvalidArgument):
        check_choice("The plan's version", document.get("version"), [VERSION])
        _check_keys("The plan", document, ["version", "model", "tp", "regions", "tensors"], ["reasons"])
        tp = check_integer("The plan's tp", document["tp"], 1)
        weights = {name: _read_weight(**each) for name, each in document["tensors"].items()}
        regions = {name: _read_region(name, each, tp, weights) for name, each in document["regions"].items()}
        regions = {name: region for name, region in regions.items() if region.weights}
        return ModulePlan(str(document["model"]), tp, weights, regions, dict(document.get("reasons", {})))


def _indented(value: Any, levels: int, indent: str = "  ") -> str:
    if not levels or not value or not isinstance(value, dict):
        return json.dumps(value, default=lambda run: [run.start, run.stop])
    lines = (
        f"{indent}  {json.dumps(key)}: {_indented(each, levels - 1, indent + '  ')}" for key, each in value.items()
    )
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def _check_keys(what: str, fields: dict[str, Any], required: Collection[str], optional: Collection[str]) -> None:
    for key in fields:
        check_choice(f"{what} has an unknown key. Each", key, [*required, *optional])
    if missing := [key for key in required if key not in fields]:
        raise InvalidArgument(f"{what} lacks {missing[0]!r}.")


def _read_weight(shape: Any, quantization: Any = None, int8_axis: int | None = None, **others: Any) -> Weight:
    if int8_axis is not None:  # in the files of earlier releases
        quantization = {"kind": "int8", "block_bytes": 34, "is_transposed": int8_axis == 0}
    return Weight(tuple(shape), quantization=quantization and Quantization(**quantization), **others)


def _read_region(name: str, fields: dict[str, Any], tp: int, weights: dict[str, Weight]) -> Region:
    _check_keys(f"The plan's region {name!r}", fields, ["weights"], ["attributes", "norms", "full_width"])
    check_choice(f"full_width in the plan's region {name!r}", fields.get("full_width", False), [True, False])
    attributes = {
        path: tuple(check_integer(f"The plan's {path}", value) for value in _by_rank(path, values, tp))
        for path, values in fields.get("attributes", {}).items()
    }
    return Region(
        {key: _read_split(key, each, tp, weights) for key, each in fields["weights"].items()},
        attributes,
        {key: _read_ranges(key, each, tp, 2**31) for key, each in fields.get("norms", {}).items()},
        bool(fields.get("full_width")),
    )


def _read_split(name: str, fields: dict[str, Any], tp: int, weights: dict[str, Weight]) -> Split:
    if name not in weights:
        raise InvalidArgument(f"The plan splits {name}, which is not among its model's tensors.")
    if fields.get("style") not in get_args(Style):
        raise InvalidArgument(
            f"The plan gives {name} the style {fields.get('style')!r}. The styles are {', '.join(get_args(Style))}. "
            "To keep weights whole, remove their region."
        )
    if fields["style"] == "once":
        return Split("once")
    _check_keys(f"The plan's entry for {name}", fields, ["style", "axis", "ranges"], [])
    shape = weights[name].shape
    axis = check_integer(f"The plan's axis for {name}", fields["axis"], 0, len(shape) - 1)
    return Split(fields["style"], axis, _read_ranges(name, fields["ranges"], tp, shape[axis]))


def _read_ranges(name: str, by_rank: Any, tp: int, size: int) -> tuple[Ranges, ...]:
    def read_range(start: Any, stop: Any) -> range:
        check_integer(f"The start of a range of {name} in the plan", start, 0, size)
        return range(start, check_integer(f"The end of a range of {name} in the plan", stop, start, size))

    return tuple(tuple(read_range(*pair) for pair in pairs) for pairs in _by_rank(name, by_rank, tp))


def _by_rank(name: str, values: Any, tp: int) -> list[Any]:
    if not isinstance(values, list) or len(values) != tp:
        raise InvalidArgument(f"The plan needs a list with one entry for each of {tp} ranks for {name}, not {values}.")
    return values
