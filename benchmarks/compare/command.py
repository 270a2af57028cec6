"""Measures cymempool beside its peers, writes JSON, a table and a chart, and checks the targets.

Exits with status 1 if a target is missed or could not be checked.
"""

import argparse
from pathlib import Path

from compare.chart import render_chart
from compare.results import ARENA, BASELINE, Results
from compare.table import render_table
from compare.targets import check_targets


def main() -> int:
    parser = argparse.ArgumentParser(prog="python benchmarks/compare", description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("traces", nargs="*", default=[], type=Path, metavar="TRACE", help="more to replay")
    source.add_argument("--from", dest="saved", type=Path, metavar="JSON", help="render an earlier run")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("build"), metavar="FOLDER", help="default: %(default)s"
    )
    parser.add_argument(
        "--baseline", type=Path, metavar="FOLDER", help="holds another build of cymempool, to measure as well"
    )
    parser.add_argument(
        "--contenders", metavar="NAME,...", help="the columns to measure besides the arena (default: all)"
    )
    parser.add_argument(
        "--traces-only", action="store_true", help="only the traces' times and footprints, and their targets"
    )
    options = parser.parse_args()
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        results = Results.load(options.saved) if options.saved else measure(options)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    checks = check_targets(results)
    table = render_table(results, checks)
    print(table, end="", flush=True)
    (options.output / "comparison.md").write_text(table)
    render_chart(results, options.output / "comparison.svg")
    return int(not all(check.met for check in checks))


def measure(options: argparse.Namespace) -> Results:
    # Imported here, so that rendering an earlier run needs no build of cymempool.
    from compare.contenders import CONTENDERS
    from compare.schedule import Run, compare
    from compare.workloads import recorded

    known = [name for name in CONTENDERS if name != BASELINE]
    chosen = {ARENA, *(map(str.strip, options.contenders.split(",")) if options.contenders else known)}
    if unknown := chosen.difference(known):
        raise ValueError(f"no contender is named {min(unknown)!r}; the names are {', '.join(known)}")
    if baseline := options.baseline and options.baseline.resolve():
        if not (baseline / "cymempool").is_dir():
            raise ValueError(f"{baseline} has no folder cymempool; make one with pip install --target")
        chosen.add(BASELINE)
    names = [name for name in CONTENDERS if name in chosen]
    run = Run(recorded(options.traces), names, baseline, options.traces_only)
    return compare(run, options.output / "comparison.json")
