"""A plan as HTML: one page with no script that loads nothing, or a part of a notebook."""

import html
import importlib.util
from collections.abc import Sequence
from pathlib import Path

from tightfit.report.content import Reportable

_SUFFIXES = (".html", ".svg", ".png", ".pdf")
_NO_MATPLOTLIB = "drawing a plan needs matplotlib: pip install 'tightfit[report]'"
_STYLE = """
.tightfit svg { width: 100%; max-width: 72em; height: auto; margin-top: 1em; }
.tightfit table { border-collapse: collapse; margin: 1em 0; }
.tightfit th, .tightfit td { padding: 0.2em 1.5em 0.2em 0; border-bottom: 1px solid #8884; text-align: left; }
.tightfit td:first-child, .tightfit p, .tightfit h1 { overflow-wrap: anywhere; }
.tightfit tr > :nth-child(n + 3) { text-align: right; white-space: nowrap; }
.tightfit p { margin: 0.3em 0; }
"""
_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
</head>
<body class="tightfit" style="font: 15px system-ui, sans-serif; max-width: 72em; margin: auto; padding: 1em">
<h1 style="font-size: 1.4em">{title}</h1>
{body}
</body>
</html>
"""


def _can_draw() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def check(path: Path, argument: str) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"{argument} {str(path)!r} must end in one of {', '.join(_SUFFIXES)}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{argument} {str(path)!r} is in a folder that does not exist")
    if not _can_draw():
        raise ImportError(_NO_MATPLOTLIB)


def write(
    plan: Reportable, path: Path, title: str = "tightfit plan", lines: Sequence[str] | None = None
) -> None:
    """`lines` take the place of the plan's own summary."""
    check(path, "Plan.plot: path")
    if path.suffix.lower() == ".html":
        page = _PAGE.format(title=html.escape(title), body=fragment(plan, lines))
        path.write_text(page, encoding="utf-8")
    else:
        path.write_bytes(_drawn(plan, path.suffix.lower()[1:]))


def fragment(plan: Reportable, lines: Sequence[str] | None = None) -> str:
    if _can_draw():
        document = _drawn(plan, "svg").decode()
        picture = document[document.index("<svg") :]
    else:
        picture = f"<p><i>{html.escape(_NO_MATPLOTLIB)}</i></p>"
    paragraphs = "".join(f"<p>{html.escape(line)}</p>" for line in lines or plan._summary())
    head, *rows = plan._rows()
    table = _row("th", head) + "".join(_row("td", row) for row in rows)
    return f'<div class="tightfit"><style>{_STYLE}</style>{paragraphs}{picture}<table>{table}</table></div>'


def _row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"


def _drawn(plan: Reportable, format: str) -> bytes:
    from tightfit.report.figure import drawn  # matplotlib is an extra

    return drawn(plan._charts(), format)
