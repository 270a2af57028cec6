"""`cymempool report`: where the memory went."""

import argparse
import os

from cymempool._cli.errors import UsageError
from cymempool._cli.terminal import print_table, print_text
from cymempool._cli.traces import TRACE_HELP, device_argument, load
from cymempool._trace.export import report_path, write_report
from cymempool._trace.read import choose_trace
from cymempool._trace.summary import NUMBER_COLUMNS, Summary, summarize

_MAX_ROWS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", metavar="TRACE", help=TRACE_HELP)
    parser.add_argument(
        "--device",
        metavar="N",
        type=device_argument,
        help="the recorded device, or 'host' (default: the GPU with the highest peak)",
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="also write a page (.html), a plot (.png, .svg) or a file for PyTorch's memory viewer (.pickle)",
    )


def run(args: argparse.Namespace) -> int:
    if args.output is not None:
        _check_output(args.output, args.trace)
    trace = choose_trace(load(args.trace), args.device)
    if args.output is not None:
        write_report(trace, args.output)
    _print_summary(summarize(trace))
    return 0


def _print_summary(summary: Summary) -> None:
    print_text(summary.title, "bold")
    print_table(summary.facts, header=False)
    for note in summary.notes:
        print_text(f"Note: {note}.")
    for section in summary.sections:
        print_text(f"\n{section.title}", "bold")
        print_text(section.lead)
        for table in section.tables(_MAX_ROWS):
            print_text()
            print_table(table, right=range(NUMBER_COLUMNS))


def _check_output(output: str, trace: str) -> None:
    try:
        path = report_path(output)
    except ValueError as error:
        raise UsageError(str(error)) from None
    if path.exists() and os.path.samefile(path, trace):
        raise UsageError(f"{output} is the trace itself; choose another name for the report")
