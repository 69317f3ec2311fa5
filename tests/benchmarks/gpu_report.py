"""Holds the GPU benchmarks against the speed targets: gpu_report.py PARAMD_JSON TORCH_JSON"""

import json
import sys
from pathlib import Path

# The targets were set for this GPU. On another they are shown, but a miss is no failure.
TARGET_GPU = "H100"


def comparisons(paramd, torch):
    """Yields what is compared, paramd's milliseconds, its speed over the peer's, and the target."""
    runs = {run["name"].split("/")[0]: run for run in paramd["benchmarks"]}
    for rule in ("adan", "adabound", "qhm"):
        yield f"{rule} / copy bandwidth", runs[rule]["ours_ms"], runs[rule]["speed"], 0.85
    for rule, peer, target in (("adan", "foreach", 3), ("adam", "fused", 1)):
        ours = runs[rule]["ours_ms"]
        yield f"{rule} / PyTorch {peer}", ours, torch["ms"][rule] / ours, target


def main():
    paramd, torch = (json.loads(Path(path).read_text()) for path in sys.argv[1:])
    rows = list(comparisons(paramd, torch))
    gpu = paramd["context"]["gpu"]
    if "simulated" in gpu or torch["device"] != "cuda":
        print(f"All {len(rows)} ratios can be formed. None is shown, as they are not a GPU's.")
        return

    copy_ms = paramd["benchmarks"][0]["peer_ms"]
    # The copy reads and writes 4 bytes for each parameter.
    bandwidth = 8 * torch["parameters"] / copy_ms / 1e9
    print(f"{gpu}, {torch['parameters']:,} parameters, copy bandwidth {bandwidth:.2f} TB/s")
    print(f"{'':28}{'ms':>8}{'ratio':>8}{'target':>8}")
    for name, milliseconds, ratio, target in rows:
        verdict = "met" if ratio >= target else "MISSED"
        print(f"{name:28}{milliseconds:8.3f}{ratio:8.3f}{target:8.2f}  {verdict}")
    if TARGET_GPU not in gpu:
        print(f"The targets are for an {TARGET_GPU}, so a miss here is no failure.")
    elif any(ratio < target for _, _, ratio, target in rows):
        sys.exit(1)


if __name__ == "__main__":
    main()
