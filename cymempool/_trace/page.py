"""Writes a report as one HTML page that loads nothing and runs no script."""

from html import escape

from cymempool._trace.summary import NUMBER_COLUMNS, Section, summarize
from cymempool._trace.svg import render_chart
from cymempool._trace.trace import Trace

_MAX_ROWS = 20

_STYLE = """
:root { color-scheme: light dark; --ink: #1d2129; --dim: #5d6572; --rule: #8884; --alert: #d33; }
@media (prefers-color-scheme: dark) { :root { --ink: #e8eaee; --dim: #a2a9b5; --alert: #f66; } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); max-width: 62rem; margin: 2rem auto;
       padding: 0 1rem; }
h1 { font-size: 1.5rem; }
h1, p, li { overflow-wrap: anywhere; }
h2 { font-size: 1.15rem; margin: 2.2rem 0 0; }
dl { display: flex; flex-wrap: wrap; gap: .6rem 2.2rem; }
dt, th, .note { color: var(--dim); }
dd { margin: 0; font-weight: 600; }
figure { margin: 1.5rem 0; }
figcaption ul { display: flex; flex-wrap: wrap; gap: .2rem 1.4rem; list-style: none; margin: 0; padding: 0; }
figcaption i { display: inline-block; width: .8em; height: .8em; margin-right: .4em; }
i.reserved { height: .3em; border-top: 2px solid var(--ink); }
i.failure { width: 0; border-left: 2px dashed var(--alert); }
i.peak { background: var(--alert); border-radius: 50%; }
svg { min-width: 40rem; }
svg text { fill: var(--dim); font-size: 13px; }
path.grid { stroke: var(--rule); }
path.reserved { fill: none; stroke: var(--ink); stroke-width: 1.5; }
path.failure { stroke: var(--alert); stroke-width: 1.5; stroke-dasharray: 5 4; }
circle.peak { fill: var(--alert); }
.strip { fill: transparent; }
.strip:hover { fill: var(--rule); }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; margin: .5rem 0 1rem; }
th, td { padding: .25rem .7rem; border-bottom: 1px solid var(--rule); text-align: left; vertical-align: top; }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; min-width: 3.8rem; }
td:nth-child(5) { font: .9em/1.7 ui-monospace, monospace; overflow-wrap: anywhere; min-width: 20rem; }
"""


def render_page(trace: Trace) -> str:
    summary = summarize(trace)
    facts = "".join(f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in summary.facts)
    notes = "".join(f'<p class="note">Note: {escape(note)}.</p>' for note in summary.notes)
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Memory report: {escape(summary.title)}</title>
<style>{_STYLE}</style>
</head>
<body>
<h1>Memory report: {escape(summary.title)}</h1>
<dl>{facts}</dl>
{notes}
{render_chart(trace)}
{"".join(map(_section, summary.sections))}
</body>
</html>
"""


def _section(section: Section) -> str:
    tables = "".join(
        f'<div class="scroll"><table><thead>{_row("th", header)}</thead>'
        f"<tbody>{''.join(_row('td', row) for row in rows)}</tbody></table></div>"
        for header, *rows in section.tables(_MAX_ROWS)
    )
    return f"<section><h2>{section.title}</h2><p>{escape(section.lead)}</p>{tables}</section>\n"


def _row(tag: str, row: tuple[str, ...]) -> str:
    numbers = "".join(f'<{tag} class="number">{escape(cell)}</{tag}>' for cell in row[:NUMBER_COLUMNS])
    names = "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row[NUMBER_COLUMNS:])
    return f"<tr>{numbers}{names}</tr>"
