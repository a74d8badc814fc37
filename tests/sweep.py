"""Splits a tiny model of every type in support/zoo.py, and writes docs/reference/supported-models.md.

Run it as `.venv/bin/python tests/sweep.py`. It fails if any model gives another answer than transformers.
"""

import sys
import tempfile
from pathlib import Path

import transformers

from shardwise.models.families.registry import FAMILIES
from shardwise.models.families.wrappers import WRAPPERS
from support import zoo
from support.routes import routes_of
from support.sweeping import run_cases, save_type

RANKS = (2, 3)
PAGE = """# Tested model types

`sw.load` accepts any transformers model, and [probing](../guides/any-model.md) decides how much of it is sharded. This
page lists the model types that are tested regularly. `tests/sweep.py` generates it, here with transformers
{version}.

Each type is shrunk to two layers and six heads, and all its parameters are randomized. Its checkpoint is loaded on real
ranks, and must match transformers within 1e-4 in the outputs and in every hidden state. If transformers can generate
with the tiny model, the tokens and logits of 16 decode steps must match too. **All of these types match.**

The figures are the plan's `sharded_fraction` at 2 and 3 ranks. An asterisk marks a plan with a
[full-width region](plans.md#regions). Types in bold also have an
[optimized implementation](models.md#optimized-model-families) in `sw.LLM`.

The last column is the [route](models.md#routes) that `sw.LLM` takes on transformers' code. On two ranks, each type's
log-probabilities must match within 1e-4 for a mixed batch, for prompts with a common prefix, and after preemption.
"Not causal" means that a token's logits depend on later tokens, so `sw.LLM` refuses the model.
"""


def cell(outcome):
    return f"{outcome.fraction:.0%}" + "\\*" * outcome.full_width


def section(title, names, causal):
    with tempfile.TemporaryDirectory() as folder:
        cases = {name: save_type(name, causal, Path(folder)) for name in names}
        by_ranks = [run_cases(cases, ranks) for ranks in RANKS]
    outcomes = {name: [each[name] for each in by_ranks] for name in sorted(names)}
    if faults := [f"{name}: {each.fault}" for name, both in outcomes.items() for each in both if each.fault]:
        sys.exit("\n".join(faults))
    well_split = sum(all(each.fraction >= 0.9 for each in both) for both in outcomes.values())
    summary = f"{well_split} of {len(names)} reach 90% at both rank counts."
    titles = ["Type", "2 ranks", "3 ranks"]
    rows = {
        name: [f"**{name}**" if name in FAMILIES | WRAPPERS else name, *map(cell, both)]
        for name, both in outcomes.items()
    }
    if causal:
        routes = routes_of(names)
        packed = sum(each in ("paged", "recurrent") for each in routes.values())
        batched = packed + sum(each == "own cache" for each in routes.values())
        summary += f" In `sw.LLM`, {batched} run in batches, and {packed} reuse prefixes."
        titles, rows = [*titles, "Route"], {name: [*cells, routes[name]] for name, cells in rows.items()}
    table = [f"| {' | '.join(cells)} |" for cells in (titles, *rows.values())]
    return "\n".join([f"## {title}", "", summary, "", table[0], "|---" * len(titles) + "|", *table[1:], ""])


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    sections = [
        section("Hybrid and latent attention", zoo.HYBRID, causal=True),
        section("Encoders, vision, audio and multimodal", list(zoo.OTHERS), causal=False),
        section("Causal language models", zoo.CAUSAL, causal=True),
    ]
    page = "\n".join([PAGE.format(version=transformers.__version__), *sections])
    (Path(__file__).parent.parent / "docs/reference/supported-models.md").write_text(page)
