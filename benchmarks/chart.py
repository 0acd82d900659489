"""The chart of the `peers` section: a panel for each workload."""

from pathlib import Path

from benchmarks import markdown
from benchmarks.comparison import DRIVER, STREAMS, best_peer
from benchmarks.peers import PEERS
from benchmarks.settings import Results
from benchmarks.workloads import WORKLOADS

_COLOURS = {DRIVER: "#1f5fa8", STREAMS: "#6ba3dc"}
_LOADERS = [*_COLOURS, *(name for name, peer in PEERS.items() if not peer.note)]


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    names = [name for name in WORKLOADS if name in results]
    columns, rows = min(len(names), 3), -(-len(names) // 3)
    figure = Figure(figsize=(1.5 + 3.2 * columns, 0.4 + 2.3 * rows), layout="constrained")
    figure.suptitle("Examples a second (dashed: the target)", fontsize=11)
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    for panel, name in zip(panels, names, strict=False):
        rates, best = results[name], best_peer(results[name])
        shown = [rates.get(loader, "not run") for loader in _LOADERS]
        widths = [0 if isinstance(rate, str) else rate for rate in shown]
        colours = [_COLOURS.get(loader, "#666666" if loader == best else "#bbbbbb") for loader in _LOADERS]
        bars = panel.barh(_LOADERS, widths, color=colours, height=0.7)
        target = WORKLOADS[name].target * rates[best] if best else 0
        if target:
            panel.axvline(target, color="#c0392b", linestyle="--", linewidth=1)
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 1}
        panel.bar_label(bars, list(map(markdown.rate, shown)), padding=3, fontsize=9, bbox=backing)
        panel.set_title(name, loc="left", fontweight="bold", fontsize=11)
        panel.set(xticks=[], xlim=(0, 1.25 * max(*widths, target, 1)))
        panel.tick_params(left=False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    for panel in panels[len(names) :]:
        panel.set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=130)
