"""Draws docs/performance.svg from the first table of docs/performance.md. Needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parent.parent / "docs"
COLOURS = "#0072b2", "#e69f00", "#009e73"


def read_ratios():
    """For each job, the ratio to llama.cpp of each model and file type."""
    table = re.search(r"(?:^\|.*\n)+", (DOCS / "performance.md").read_text(), re.MULTILINE)[0]
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return {
        job: {f"{row[0]}, {row[2]}": float(re.search(r"([\d.]+)\N{MULTIPLICATION SIGN}", row[at])[1]) for row in rows}
        for at, job in enumerate(header[3:], 3)
    }


def draw(ratios):
    figure, panels = plt.subplots(1, len(ratios), figsize=(9, 3.4), sharey=True, layout="constrained")
    for panel, colour, (job, files) in zip(panels, COLOURS, ratios.items(), strict=True):
        bars = panel.barh(list(files), list(files.values()), color=colour)
        panel.bar_label(bars, fmt="%g\N{MULTIPLICATION SIGN}", padding=2, fontsize=8)
        panel.axvline(1, color="black", linewidth=0.8, linestyle="--")
        panel.set(title=job, ylim=(len(files) - 0.5, -0.5), xlim=(0, 1.2 * max(files.values())))
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Speed relative to llama.cpp on the same file and two Zen 5 cores (1 is a tie)", fontsize=10)
    return figure


if __name__ == "__main__":
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "shardwise"})  # small, and the same at every run
    draw(read_ratios()).savefig(DOCS / "performance.svg", metadata={"Date": None})
