"""Turns measurements into verdicts and a Markdown table."""

from collections.abc import Iterator, Mapping

from bench.case import OURS, Target
from bench.measure import Record


def judge(target: Target, record: Record, earlier: Mapping[str, Record]) -> Record:
    """`ratio` and `met` are None where either side was not timed."""
    theirs = (earlier[target.case] if target.case else record)["times"].get(target.contender)
    ours = record["times"].get(OURS)
    ratio = theirs["median"] / ours["median"] if theirs and ours else None
    return {
        "against": target.case or target.contender,
        "at_least": target.at_least,
        "ratio": ratio,
        "met": None if ratio is None else ratio >= target.at_least,
    }


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms")
    value = seconds * scale
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def machine_line(results: Record) -> str:
    hardware = results["hardware"]
    parts = filter(None, [hardware["gpu"], hardware["cpu"], f"{hardware['cores']} cores"])
    return ", ".join(parts)


def markdown(results: Record) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    lines = [f"{machine_line(results)}; {versions}. Medians of {results['rounds']} rounds."]
    if results["quick"]:
        lines += ["", "**A quick run: small sizes and few rounds, so its figures mean little.**"]
    if (load := results["hardware"]["load_at_start"]) > results["hardware"]["cores"] / 2:
        lines += ["", f"**The machine may have been busy: its load was {load:.1f} at the start.**"]
    for header, rows in [
        (["Work", "Contender", "Time", "Spread", "Time ÷ ours"], _time_rows(results)),
        (["Work", "Speed against", "Target", "Measured", "Verdict"], _target_rows(results)),
    ]:
        if body := list(rows):
            table = [header, ["---"] * len(header), *body]
            lines += ["", *(f"| {' | '.join(row)} |" for row in table)]
    records = [*results["cases"], *results["checks"]]
    notes = [*results["notes"]]
    for record in records:
        notes += [n if "skipped" in n else f"{record['name']}: {n}" for n in record["notes"]]
    if notes:
        lines += ["", *(f"- {note}" for note in dict.fromkeys(notes))]
    return "\n".join(lines) + "\n"


def _time_rows(results: Record) -> Iterator[list[str]]:
    for case in results["cases"]:
        ours = case["times"].get(OURS)
        for row, (name, time) in enumerate(case["times"].items()):
            median, (low, high) = time["median"], time["quartiles"]
            yield [
                "" if row else case["name"],
                f"**{name}**" if name == OURS else name,
                duration(median),
                f"±{(high - low) / 2 / median:.0%}",
                f"{median / ours['median']:.2f}" if ours else "",
            ]


def _target_rows(results: Record) -> Iterator[list[str]]:
    verdicts = {True: "met", False: "**missed**", None: "not measured"}
    for case in results["cases"]:
        for target in case["targets"]:
            ratio = "" if target["ratio"] is None else f"{target['ratio']:.2f}"
            bound = f"≥ {target['at_least']:.3g}"
            yield [case["name"], target["against"], bound, ratio, verdicts[target["met"]]]
    for check in results["checks"]:
        for kind, count in check["counts"].items():
            yield [f"{check['name']}: {kind}", "", "0", str(count), verdicts[count == 0]]
