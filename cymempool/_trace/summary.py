"""The content of a report, ready for a terminal or a page."""

from dataclasses import dataclass

from cymempool._base.errors import describe_device
from cymempool._base.sizes import format_size
from cymempool._trace.analysis import Holding, by_library, failures, holdings
from cymempool._trace.trace import Trace

NUMBER_COLUMNS = 3  # The first columns of a section's tables hold numbers.


@dataclass(frozen=True)
class Section:
    """What was live at one moment."""

    title: str
    lead: str
    held: list[Holding]

    def tables(self, max_rows: int) -> list[list[tuple[str, ...]]]:
        """Return a table by library and, if the trace has call sites, one by site. Row 0 is the header."""
        tables = []
        if self.held:
            tables.append([row[:-1] for row in self._rows(by_library(self.held), max_rows)])
        if any(holding.site for holding in self.held):
            tables.append(self._rows(self.held, max_rows))
        return tables

    def _rows(self, held: list[Holding], max_rows: int) -> list[tuple[str, ...]]:
        total = _total(held) or 1
        if len(held) > max_rows:
            rest = held[max_rows - 1 :]
            others = Holding(f"({len(rest):,} more)", " ", _total(rest), _blocks(rest))
            held = [*held[: max_rows - 1], others]
        header: list[tuple[str, ...]] = [("Live", "Share", "Blocks", "Library", "Call site")]
        return header + [
            (format_size(size), f"{size / total:.1%}", f"{blocks:,}", library, site or "not recorded")
            for library, site, size, blocks in held
        ]


@dataclass(frozen=True)
class Summary:
    title: str
    facts: list[tuple[str, str]]
    notes: list[str]
    sections: list[Section]


def summarize(trace: Trace) -> Summary:
    failed = failures(trace)
    at_peak = holdings(trace, trace.peak_index)
    at_end = holdings(trace, len(trace.events) - 1)

    facts = [("Peak live", exact_size(trace.peak_used))]
    if trace.has_reserved:
        facts.append(("Peak reserved", exact_size(int(trace.events["reserved"].max()))))
    if trace.capacity:
        facts.append(("Capacity", exact_size(trace.capacity)))
    facts += [
        ("Events", f"{trace.event_count:,}"),
        ("Streams", f"{trace.stream_count:,}"),
        ("Failed requests", f"{len(failed):,}"),
        ("Unmatched frees", f"{trace.unmatched_frees:,}"),
    ]

    notes = list(trace.notes)
    if trace.unmatched_frees:
        notes.append(
            "unmatched frees mean that the trace starts mid-run; older blocks are not in its figures"
        )

    sections = [
        Section(
            "Live at the peak", f"{_amount(at_peak)}, {describe_moment(trace, trace.peak_index)}.", at_peak
        )
    ]
    if len(failed):
        sections.append(_failure_section(trace, int(failed[-1]), len(failed)))
    leaks = f"{_amount(at_end)} never freed before the trace ended." if at_end else "None."
    sections.append(Section("Leaks", leaks, at_end))

    title = trace.name if trace.device is None else f"{trace.name}, {describe_device(trace.device)}"
    return Summary(title, facts, notes, sections)


def exact_size(size: int) -> str:
    return f"{format_size(size)} ({size:,} bytes)"


def describe_live(trace: Trace, index: int) -> str:
    """Say on one line what is live once event `index` has happened."""
    held = holdings(trace, index)
    if not held:
        return "nothing was live"
    largest = ", ".join(f"{format_size(h.size)} by {_who(h.library, h.site)}" for h in held[:3])
    known = any(library or site for library, site in trace.origins)
    return f"live were {_amount(held)}" + (f", led by {largest}" if known else "")


def _failure_section(trace: Trace, index: int, count: int) -> Section:
    """The last failure is shown, since a job often recovers from earlier ones."""
    size = int(trace.events["size"][index])
    asker = _who(*trace.origins[trace.events["origin"][index]])
    held = holdings(trace, index)
    request = f"A request for {format_size(size)}" + (f" by {asker}" if asker else "")
    return Section(
        "Live at the last failure" if count > 1 else "Live at the failure",
        f"{request} failed {describe_moment(trace, index)}, beside {_amount(held)}. "
        f"It needed at least {exact_size(_total(held) + size)} in all.",
        held,
    )


def _who(library: str, site: str) -> str:
    return " at ".join(filter(None, (library, site)))


def describe_moment(trace: Trace, index: int) -> str:
    time = f" ({trace.events['time'][index]:.3f} s)" if trace.timed else ""
    return f"at event {index + 1:,}{time}"


def _amount(held: list[Holding]) -> str:
    return f"{format_size(_total(held))} in {_blocks(held):,} block{'' if _blocks(held) == 1 else 's'}"


def _total(held: list[Holding]) -> int:
    return sum(holding.size for holding in held)


def _blocks(held: list[Holding]) -> int:
    return sum(holding.blocks for holding in held)
