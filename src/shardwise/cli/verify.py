"""`shardwise verify`."""

from typing import Annotated

import typer

from shardwise.cli.flags import Keywords, Model
from shardwise.errors import InvalidArgument, ShardwiseError
from shardwise.llm import LLM
from shardwise.ranks.host import Host
from shardwise.startup.blueprint import Blueprint
from shardwise.startup.options import Options

_TOKENS = 48
_TEXT = (
    "Lighthouses were once lit by open fires, and later by oil lamps set behind rings of glass. A keeper trimmed "
    "the wick, wound the clockwork that turned the beam, and wrote down the weather every four hours."
)


def verify(
    model: Model,
    prompt: Annotated[str | None, typer.Option(help="The text to compare on.")] = None,
    *,
    options: Keywords,
) -> None:
    """Compare each layer with transformers, by default in float32. This process loads the whole model."""
    options = {"dtype": "float32"} | options
    checked = Options(**options)
    if checked.random_weights:
        raise InvalidArgument("verify needs the model's own weights, so it cannot take --random-weights.")
    from shardwise.cli.comparison import compare

    with LLM(model, **options) as llm:
        shape = llm._layout.description
        if prompt is not None:
            ids = llm._prompts.read(prompt, "The prompt", new_tokens=0)
        elif llm.tokenizer:
            ids = llm.tokenizer.encode(_TEXT)[: llm.max_context]
        else:
            ids = [(7 + 37 * index) % shape.vocabulary for index in range(min(_TOKENS, llm.max_context))]
        ours, dtype = llm._forward(ids, "states"), llm._layout.dtype
    stages = compare(Blueprint(model, checked, Host()), dtype, ids, ours)
    for stage in stages:
        verdict = "ok" if stage.agrees else "DIFFERS"
        print(f"{stage.name:<28} difference {stage.difference:.1e}  allowed {stage.allowed:.1e}  {verdict}")
    if first := next((stage for stage in stages if not stage.agrees), None):
        raise ShardwiseError(f"The first layer that differs from transformers is {first.name}.")
    print(f"All layers and the logits match transformers in {dtype}, on {len(ids)} tokens.")
