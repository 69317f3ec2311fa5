"""Draws what `slow_links.py --json` wrote: plot_slow_links.py RESULTS.json OUT.svg"""

import json
import statistics
import sys
from pathlib import Path

from matplotlib import pyplot

results = json.loads(Path(sys.argv[1]).read_text())
pyplot.rcParams["svg.fonttype"] = "none"
figure, (losses, shares) = pyplot.subplots(
    2, figsize=(8, 6), height_ratios=(3, 1), layout="constrained"
)
for name, found in results["modes"].items():
    megabytes, seeds = found["bytes"] / 1e6, found["losses"]
    colour = "#1f6fb2" if "int4" in name or "top-k" in name else "#777777"
    losses.plot([megabytes] * len(seeds), seeds, "o", color=colour, markersize=4)
    losses.annotate(f"  {name}", (megabytes, statistics.mean(seeds)), va="center", color=colour)
losses.set(xscale="log", xlabel="MB for each worker, both ways", ylabel="held-out loss, by seed")
losses.set_xlim(right=8 * losses.get_xlim()[1])
bars = shares.barh(
    list(results["computing"]), [100 * s for s in results["computing"].values()], color="#1f6fb2"
)
shares.bar_label(bars, fmt=" %.0f%%")
shares.set(xlim=(0, 108), xlabel="share of a worker's time spent computing, on a slow link")
for panel in (losses, shares):
    panel.spines[["top", "right"]].set_visible(False)
figure.savefig(sys.argv[2], metadata={"Date": None} if sys.argv[2].endswith(".svg") else None)
