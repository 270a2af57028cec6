"""A run as Markdown."""

import re
import statistics
from collections.abc import Iterable, Sequence

from compare.results import PAIR, STREAM_KINDS, THREADS, Results, on_threads
from compare.targets import MEAN, Check

_MEASURES = {
    "warm": "Warm, ns",
    "cold": "Cold, ns",
    "p99": "99th percentile, ns",
    "peak_reserved": "Peak reserved in three passes with no limit, over peak live",
    "cold_peak_reserved": "The same after the cold pass alone",
    "varied_peak_reserved": "The same with sizes that vary by 5% between the passes",
    "smallest_limit": "Smallest limit, over peak live",
    "cold_at_limit": "First pass at the tight limit, 1.01 times peak live plus 64 MiB, ns",
    "warm_at_limit": "Second pass at the tight limit, ns",
}
_RATIOS = ("peak_reserved", "cold_peak_reserved", "varied_peak_reserved", "smallest_limit")


def render_table(results: Results, checks: list[Check]) -> str:
    machine = "{GPU}, CUDA {CUDA}, Python {Python}".format_map(results.machine)
    libraries = "; ".join(dict.fromkeys(filter(None, results.versions.values())))
    sections = [
        "# The comparison",
        f"{machine}; {libraries}.",
        "A figure is a median, and ± is half the range of its repeats. Times are for an event, or for a pair "
        f'in the "pair" and "live" rows. A percentile includes {results.timer_ns:.0f} ns of the timer.',
        *(f"## {title}\n\n{table}" for key, title in _MEASURES.items() if (table := _measure(results, key))),
    ]
    if results.c_table:
        sections.append(f"## Through the C table, ns an event\n\n{_c_table(results)}")
    if results.gaps:
        gaps = ([gap["allocator"], gap["work"], gap["reason"]] for gap in results.gaps)
        sections.append(f"## Not measured\n\n{_markdown(['Allocator', 'Work', 'Why'], gaps, 3)}")
    rows = ([check.target, check.work, _figure(check), "met" if check.met else "MISSED"] for check in checks)
    sections.append(f"## Targets\n\n{_markdown(['Target', 'Work', 'Measured', ''], rows, 4)}")
    return "\n\n".join(sections) + "\n"


def _measure(results: Results, measure: str) -> str:
    order = dict.fromkeys([*results.traces, PAIR, *results.python])
    works = [work for work in order if any(results.samples(work, n, measure) for n in results.versions)]
    names = [name for name in results.versions if any(results.samples(w, name, measure) for w in works)]
    digits = 3 if measure in _RATIOS else 0
    rows = [[w, *(_cell(results.samples(w, name, measure), digits) for name in names)] for w in works]
    means = [f"{results.mean(name, measure):,.{digits}f}".replace("nan", "-") for name in names]
    if set(means) != {"-"}:
        rows.insert(len(results.traces), [f"{MEAN} of the traces", *means])
    return _markdown(["", *names], rows, 1) if works else ""


def _c_table(results: Results) -> str:
    columns = (*STREAM_KINDS, on_threads(1), on_threads(THREADS))
    rows = (
        [work, name, *(_cell(figures.get(column, []), 1) for column in columns)]
        for work, by_allocator in results.c_table.items()
        for name, figures in by_allocator.items()
    )
    titles = [f"{column.capitalize()} stream" if column in STREAM_KINDS else column for column in columns]
    return _markdown(["", "", *titles], rows, 2)


def _cell(samples: list[float], digits: int) -> str:
    if not samples:
        return "-"
    median = statistics.median(samples)
    spread = round(50 * (max(samples) - min(samples)) / median)
    return f"{median:,.{digits}f}" + (f" ±{spread}%" if spread else "")


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int) -> str:
    def line(cells: Sequence[str]) -> str:  # File names and error messages must stay text.
        return "| " + " | ".join(re.sub(r"[\\|<*\[`]", r"\\\g<0>", cell) for cell in cells) + " |"

    rule = "|" + "---|" * text_columns + "--:|" * (len(header) - text_columns)
    return "\n".join([line(header), rule, *map(line, rows)])


def _figure(check: Check) -> str:
    return "not measured" if re.search(r"\bnan\b", check.measured) else check.measured
