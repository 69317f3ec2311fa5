"""Draws what `scripts/bench --json` wrote: .cache/peers/bin/python plot.py RESULTS.json OUT.svg"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

TITLES = {
    "dense": "Dense step: push 64 MiB, update, pull 64 MiB",
    "sparse": "Sparse step: look up and push 16,384 rows of width 64",
}

results = json.loads(Path(sys.argv[1]).read_text())
pyplot.rcParams["svg.fonttype"] = "none"
figure, panels = pyplot.subplots(2, figsize=(8, 7), layout="constrained")
for panel, (name, title) in zip(panels, TITLES.items(), strict=True):
    ranked = sorted(results["contests"][name]["figures"].items(), key=lambda x: -x[1]["median"])
    for row, (label, found) in enumerate(ranked):
        median = found["median"]
        spread = [[median - found["least"]], [found["most"] - median]]
        colour = "#1f6fb2" if label.startswith("paramd") else "#b8b8b8"
        panel.barh(label, median, xerr=spread, color=colour, error_kw={"linewidth": 0.8})
        panel.annotate(f"  {median:.1f}", (found["most"], row), va="center")
    panel.set_title(title, loc="left")
    panel.margins(x=0.12)
    panel.spines[["top", "right"]].set_visible(False)
panels[-1].set_xlabel(f"ms a step, median and range, on {results['machine']}")
figure.savefig(sys.argv[2], metadata={"Date": None} if sys.argv[2].endswith(".svg") else None)
