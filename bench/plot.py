"""Pictures of a run: a dot for each contender in each case, and a line for each on a curve."""

from pathlib import Path

from matplotlib.figure import Figure

from bench.case import OURS
from bench.measure import Record
from bench.report import contenders, curves, duration, machine_line

_OURS_COLOUR, _PEER_COLOUR = "#0b6bcb", "#70777f"


def draw(results: Record, folder: Path) -> None:
    if cases := [case for case in results["cases"] if case["times"] and not case["point"]]:
        _save(_dots(cases), results, folder / "results.png")
    if lines := curves(results):
        _save(_lines(lines), results, folder / "curves.png")


def _save(figure: Figure, results: Record, path: Path) -> None:
    figure.suptitle(machine_line(results), fontsize=10)
    figure.savefig(path, dpi=130)


def _lines(lines: dict[str, list[Record]]) -> Figure:
    rows = (len(lines) + 1) // 2
    figure = Figure(figsize=(10, 0.4 + 3 * rows), layout="constrained")
    for number, (name, cases) in enumerate(lines.items()):
        panel, axis = figure.add_subplot(rows, 2, number + 1), cases[0]["point"][1]
        for contender in contenders(cases):
            timed = [case for case in cases if contender in case["times"]]
            counts = [case["point"][2] for case in timed]
            rates = [case["point"][2] / case["times"][contender]["median"] for case in timed]
            style = "o-" if contender.startswith(OURS) else ".--"
            panel.plot(counts, rates, style, label=contender)
        panel.set_xscale("log", base=2)
        panel.set(yscale="log", xlabel=axis, ylabel=f"{axis} a second")
        panel.set_title(name, loc="left", fontsize=9, fontweight="bold")
        panel.legend(fontsize=7, frameon=False)
    return figure


def _dots(cases: list[Record]) -> Figure:
    heights = [len(case["times"]) + 0.4 for case in cases]
    figure = Figure(figsize=(8, 0.9 + 0.17 * sum(heights) + 0.3 * len(cases)), layout="constrained")
    panels = figure.subplots(len(cases), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for panel, case in zip(panels, cases, strict=True):
        for row, (name, time) in enumerate(case["times"].items()):
            colour = _OURS_COLOUR if name.startswith(OURS) else _PEER_COLOUR
            low, high = time["quartiles"]
            panel.plot([low, high], [row, row], color=colour)
            panel.plot(time["median"], row, "o", color=colour, markersize=5)
            label = duration(time["median"])
            offset = {"xytext": (6, 0), "textcoords": "offset points"}
            panel.annotate(label, (high, row), va="center", fontsize=8, color=colour, **offset)
        panel.set_yticks(range(len(case["times"])), list(case["times"]), fontsize=8)
        panel.set(xscale="log", ylim=(len(case["times"]) - 0.3, -0.7), xmargin=0.12)
        panel.set_title(case["name"], loc="left", fontsize=9, fontweight="bold", pad=3)
        panel.grid(axis="x", color="0.92")
        panel.tick_params(which="both", length=0)
        panel.spines[:].set_visible(False)
    panels[-1].set_xlabel("Seconds a call: median and quartiles, log scale. Left is faster.")
    return figure
