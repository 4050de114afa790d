"""Draws the README's chart."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.races import Result

_SERIES = {
    "compiled": ("tinyflux, compiled", "#0b5394"),
    "eager": ("tinyflux, eager", "#6fa8dc"),
    "jax.jit": ("jax.jit", "#999999"),
    "torch.compile": ("torch.compile", "#e0a060"),
}


def draw(results: Mapping[str, Result], path: Path) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    axes = figure.subplots()
    for i, (who, (label, colour)) in enumerate(_SERIES.items()):
        ratios = np.array(
            [r.seconds["torch"] / r.seconds.get(who, np.nan) for r in results.values()]
        )
        if not np.isnan(ratios).all():
            axes.bar(
                np.arange(len(results)) + 0.2 * i - 0.3,
                ratios - 1,
                0.2,
                bottom=1,
                label=label,
                color=colour,
            )
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:g}×")
    labels = [name.replace("contraction", "contraction\n") for name in results]
    axes.set_xticks(range(len(results)), labels, fontsize=9)
    axes.set_ylabel("speed relative to PyTorch eager")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
