"""What derives from an option's one declaration."""

import inspect
from dataclasses import dataclass
from typing import Annotated, Literal

import pytest
import typer
from typer.testing import CliRunner

import shardwise as sw
from shardwise import config
from shardwise.cli.flags import with_flags
from shardwise.declarations import Group, Option, check_fields, comma_separated, declarations, integer, takes

SPLIT = "tp shares dtype quantize"
RUN = "devices threads timeout all_reduce dump_programs"
HUB = "config_overrides revision subfolder token cache_dir trust_remote_code"
ENGINE = (
    "pp dp cluster expert_parallel cache_split kv_dtype max_context kv_cache_tokens memory_fraction tokenizer draft "
    "draft_tokens attention state_slots backend buckets warmup"
)


@dataclass(kw_only=True)
class Baking:
    minutes: Annotated[int, Option(Group.MODEL, integer(1, 60))] = 20
    """How long to bake.

    Longer is darker.
    """
    heat: Annotated[Literal["low", "high"] | None, Option(Group.MODEL)] = None
    """How hot, for all the `minutes`."""
    trays: Annotated[list[int] | None, Option(Group.MODEL, parse=comma_separated(int))] = None
    """Which trays."""

    def __post_init__(self):
        check_fields(self)


@dataclass
class BakeArguments(Baking):
    dough: Annotated[str, Option(Group.MODEL)]
    """What to bake."""


@takes(BakeArguments)
def bake(dough, **given):
    """Bakes.

    Returns:
        Bread.
    """
    return BakeArguments(dough, **given)


def test_a_function_gets_its_signature_help_and_checks():
    assert str(inspect.signature(bake)).startswith("(dough: 'str', *, minutes: 'int' = 20, heat: ")
    assert bake.__doc__.index("minutes: How long to bake. Longer is darker.") < bake.__doc__.index("Returns:")
    assert bake(dough="rye", heat="low") == BakeArguments("rye", minutes=20, heat="low")
    for wrong, told in [
        ({"minutes": 61}, "1 to 60"),
        ({"heat": "mild"}, "'low', 'high'"),
        ({"minuts": 5}, "'minutes'"),
    ]:
        with pytest.raises(ValueError, match=told):
            bake("rye", **wrong)


def test_a_command_gets_its_flags():
    def command(baking: Baking):
        print(baking)

    (app := typer.Typer()).command()(with_flags(command))
    assert CliRunner().invoke(app, ["--trays", "1,3"]).stdout == f"{Baking(trays=[1, 3])}\n"
    helps = {each.name: each.help for each in typer.main.get_command(app).params}
    assert (helps["minutes"], helps["heat"]) == ("How long to bake. Default: 20.", "How hot, for all the --minutes.")


@pytest.mark.parametrize(
    ("entry_point", "declared", "released"),
    [
        (sw.LLM, config.LLMArguments, f"model {SPLIT} {RUN} {HUB} random_weights adapter {ENGINE}"),
        (
            sw.load,
            config.LoadArguments,
            f"model {SPLIT} {RUN} {HUB} random_weights adapter model_class example_inputs plan mesh",
        ),
        (sw.parallelize, config.ParallelizeArguments, f"module {SPLIT} {RUN} example_inputs plan mesh"),
        (sw.plan, config.PlanArguments, f"model {SPLIT} {HUB} model_class example_inputs"),
        (sw.SamplingParams, sw.SamplingParams, "max_tokens temperature n stop logprobs json_schema num_beams"),
    ],
)
def test_entry_points_show_the_released_options_with_help(entry_point, declared, released):
    assert set(released.split()) <= inspect.signature(entry_point).parameters.keys()
    assert [each.name for each in declarations(declared) if not each.summary.endswith(".")] == []


def test_an_option_of_another_entry_point_is_refused():
    for entry_point, name in [(sw.load, "pp"), (sw.parallelize, "revision"), (sw.plan, "devices"), (sw.LLM, "mesh")]:
        with pytest.raises(ValueError, match=f"Unknown option '{name}'"):
            entry_point("model", **{name: 1})
