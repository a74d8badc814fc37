"""Draws docs/performance.svg from the first two tables of docs/performance.md. Needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parent.parent / "docs"
COLOURS = {"16 bits": "#0072b2", "int8": "#e69f00", "int4": "#009e73"}
TITLES = {"1B": "Llama-3.2-1B's shape"}
BAR = 0.27


def cells_of(table):
    return [[cell.strip(" *") for cell in row.split("|")[1:-1]] for row in table.splitlines() if "---" not in row]


def read_ratios():
    """For each model, and each job with its peer, the ratio at each width."""
    tables = re.findall(r"(?:^\|.*\n)+", (DOCS / "performance.md").read_text(), re.MULTILINE)
    (_, *widths), *rows = cells_of(tables[0])
    ratios = {}
    for job, *cells in rows:
        if not any(cells):
            jobs = ratios[job] = {}
        elif found := re.findall(r"([\d.]+)\N{MULTIPLICATION SIGN}", " ".join(cells)):
            jobs[f"{job}\nvs. llama.cpp"] = dict(zip(widths, map(float, found), strict=True))
    (_, _, _, *models), *rows = cells_of(tables[1])
    for peer, job, width, *cells in rows:
        for model, cell in zip(models, cells, strict=True):
            ratios[model][f"{job}\nvs. {peer}"] = {width: float(cell[:-1])}
    return ratios


def draw(ratios):
    figure, panels = plt.subplots(1, len(ratios), figsize=(9, 5), sharex=True, sharey=True, layout="constrained")
    for panel, (model, jobs) in zip(panels, ratios.items(), strict=True):
        for row, by_width in enumerate(jobs.values()):
            places = [row + BAR * (index - (len(by_width) - 1) / 2) for index in range(len(by_width))]
            bars = panel.barh(places, list(by_width.values()), BAR, color=[COLOURS[width] for width in by_width])
            panel.bar_label(bars, fmt="%g", padding=2, fontsize=8)
        panel.axvline(1, color="black", linewidth=0.8, linestyle="--")
        panel.set(
            title=TITLES.get(model, model),
            yticks=range(len(jobs)),
            yticklabels=list(jobs),
            ylim=(len(jobs) - 0.5, -0.5),
        )
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].legend(panels[0].containers[0], COLOURS, frameon=False)
    figure.supxlabel(
        "Speed of shardwise relative to the other tool, on two CPU cores (1 is a tie; int4 on Zen 5, others on Zen 3)",
        fontsize=10,
    )
    return figure


if __name__ == "__main__":
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "shardwise"})  # small, and the same at every run
    draw(read_ratios()).savefig(DOCS / "performance.svg", metadata={"Date": None})
