"""Turns measurements into verdicts and a Markdown table."""

import statistics
from collections.abc import Iterator, Mapping

from bench.case import OURS, Target
from bench.measure import Record

_VERDICTS = {True: "met", False: "**missed**", None: "not measured"}


def judge(target: Target, record: Record, earlier: Mapping[str, Record]) -> Record:
    """`ratio` and `met` are None where either side was not timed."""
    theirs = _figure(earlier[target.case] if target.case else record, target.contender, target)
    ours = _figure(record, target.of, target)
    ratio = (theirs + target.slack) / ours if theirs and ours else None
    against = target.case or target.contender
    return {
        "of": target.of.removeprefix(OURS).strip(", ").removesuffix(" backend") or "graph",
        "against": against
        + (f" + {duration(target.slack)}" if target.slack else "")
        + (", peak memory" if target.memory else ""),
        "at_least": target.at_least,
        "ratio": ratio,
        "met": None if ratio is None else ratio >= target.at_least,
        "mean": target.mean,
    }


def _figure(record: Record, contender: str, target: Target) -> float | None:
    if target.memory:
        return record["memory"].get(contender)
    return record["times"].get(contender, {}).get("median")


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
    lines = [f"{machine_line(results)}; {versions}. Medians of up to {results['rounds']} rounds."]
    if results["quick"]:
        lines += ["", "**A quick run: small sizes and few rounds, so its figures mean little.**"]
    if (load := results["hardware"]["load_at_start"]) > results["hardware"]["cores"] / 2:
        lines += ["", f"**The machine may have been busy: its load was {load:.1f} at the start.**"]
    for header, rows in [
        (["Work", "Backend", "Against", "Target", "Measured", "Verdict"], _target_rows(results)),
        (["Work", "Contender", "Time", "Spread", "Time ÷ ours", "Memory"], _time_rows(results)),
        *map(_curve_table, curves(results).values()),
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


def missed_targets(results: Record) -> str:
    """A line for each, with the figures of its row in the table."""
    rows = list(_target_rows(results))
    verdicts = [row[-1] for row in rows]
    unmeasured = verdicts.count(_VERDICTS[None])
    count = f"{verdicts.count(_VERDICTS[False])} of {len(rows) - unmeasured} measured"
    lines = [f"Missed targets: {count}" + (f"; {unmeasured} not measured." if unmeasured else ".")]
    for work, backend, against, bound, figure, verdict in rows:
        if verdict == _VERDICTS[False]:
            ratio = f": {against} ÷ {backend}" if against else ""
            lines.append(f"- {work}{ratio} is {figure}, and should be {bound}")
    return "\n".join(lines) + "\n"


def curves(results: Record) -> dict[str, list[Record]]:
    """The cases that are points of a curve, by its name."""
    found: dict[str, list[Record]] = {}
    for case in results["cases"]:
        if case["point"] and case["times"]:
            found.setdefault(case["point"][0], []).append(case)
    return found


def contenders(cases: list[Record]) -> list[str]:
    return list(dict.fromkeys(name for case in cases for name in case["times"]))


def _curve_table(cases: list[Record]) -> tuple[list[str], Iterator[list[str]]]:
    name, axis, _ = cases[0]["point"]

    def cell(case: Record, contender: str) -> str:
        if contender not in case["times"]:
            return ""
        seconds = case["times"][contender]["median"]
        rate = case["point"][2] / seconds
        shown = f"{rate / 1e9:.3g} GB" if axis == "bytes" else f"{rate:,.{1 if rate < 100 else 0}f}"
        return f"{duration(seconds)} ({shown}/s)"

    header = [name, *(case["name"].removeprefix(f"{name}, ") for case in cases)]
    return header, ([n, *(cell(case, n) for case in cases)] for n in contenders(cases))


def _time_rows(results: Record) -> Iterator[list[str]]:
    for case in (case for case in results["cases"] if not case["point"]):
        ours = case["times"].get(OURS)
        for row, (name, time) in enumerate(case["times"].items()):
            median, (low, high) = time["median"], time["quartiles"]
            yield [
                "" if row else case["name"],
                f"**{name}**" if name == OURS else name,
                duration(median),
                f"±{(high - low) / 2 / median:.0%}",
                f"{median / ours['median']:.2f}" if ours else "",
                f"{case['memory'][name] / 2**20:.0f} MB" if name in case["memory"] else "",
            ]


def _means(targets: list[tuple[str, Record]]) -> Iterator[tuple[str, Record]]:
    """Each name says how many cases were measured, since a run may have only some."""
    for name in dict.fromkeys(target["mean"] for _, target in targets if target["mean"]):
        members = [target for _, target in targets if target["mean"] == name]
        ratios = [target["ratio"] for target in members if target["ratio"]]
        ratio = statistics.geometric_mean(ratios) if ratios else None
        met = None if ratio is None else ratio >= members[0]["at_least"]
        yield f"{name}: geometric mean of {len(ratios)}", members[0] | {"ratio": ratio, "met": met}


def _target_rows(results: Record) -> Iterator[list[str]]:
    targets = [(case["name"], t) for case in results["cases"] for t in case["targets"]]
    for name, target in [*(pair for pair in targets if not pair[1]["mean"]), *_means(targets)]:
        ratio = "" if target["ratio"] is None else f"{target['ratio']:.2f}"
        bound = f"≥ {target['at_least']:.3g}"
        yield [name, target["of"], target["against"], bound, ratio, _VERDICTS[target["met"]]]
    for check in results["checks"]:
        for kind, count in check["counts"].items():
            bound, verdict = f"≤ {check['at_most']:g}", _VERDICTS[count <= check["at_most"]]
            yield [f"{check['name']}: {kind}", "", "", bound, f"{count:.3g}", verdict]
