"""The frame of an offline page, and the writing of text files."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape
from pathlib import Path

from npulab.support.errors import InputError
from npulab.support.files import PathLike
from npulab.support.text import printable

_STYLE = """
:root { color-scheme: light dark; --ink: #1b1f24; --paper: #fff; --shade: #f6f8fa; --rule: #d8dee4; --link: #0b5cad;
  --faint: #59636e; --good: #17692f; --bad: #c40f1e; --doubt: #8a5d00 }
@media screen and (prefers-color-scheme: dark) {
  :root { --ink: #e6edf3; --paper: #0d1117; --shade: #1a2029; --rule: #30363d; --link: #6cb6ff; --faint: #9da7b3;
    --good: #57c46c; --bad: #ff8a80; --doubt: #e3b341 } }
body { font: 14px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper); margin: 24px auto;
  padding: 0 20px; max-width: 1240px; overflow-wrap: anywhere }
h1 { font-size: 22px } h2 { font-size: 17px; margin-top: 28px }
table { border-collapse: collapse; margin: 10px 0; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: 3px 10px; border-bottom: 1px solid var(--rule); vertical-align: baseline }
details { border-top: 1px solid var(--rule); padding: 6px 0 } summary { cursor: pointer }
[id] { scroll-margin-top: 44px }
img, svg { background: #fff; border-radius: 4px } img, .fitted svg { max-width: 100%; height: auto }
a { color: var(--link) } code { white-space: nowrap } .wide { overflow-x: auto } .faint { color: var(--faint) }
.number, td[style$="right"] { text-align: right; white-space: nowrap }
.change { padding-left: 0; white-space: nowrap; font-size: 12px }
.good { color: var(--good) } .bad { color: var(--bad) } .doubt { color: var(--doubt) }
.banner { padding: 10px 14px; border-left: 5px solid; background: var(--shade) }
@media (max-width: 1100px) { .change { display: none } }
@media (max-width: 880px) { .minor { display: none } }
@media (max-width: 600px) { body { padding: 0 10px } th, td { padding: 3px 5px } }
"""
# Whatever a name holds, the page runs no script and fetches nothing.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def text(item: object) -> str:
    return escape(printable(item))


def page(title: str, parts: Iterable[str]) -> str:
    head = (
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f'<meta name="viewport" content="width=device-width"><title>{text(title)}</title><style>{_STYLE}</style>'
    )
    return "\n".join([f'<!DOCTYPE html><html lang="en"><head>{head}</head><body>', *parts, "</body></html>\n"])


def wide(content: str) -> str:
    return f'<div class="wide">{content}</div>'


def fitted(svg: str) -> str:
    """Shrunk to the page if need be, so that both sides of a change stay in sight."""
    return f'<div class="fitted">{svg}</div>'


def section(anchor: str, summary: str, content: str) -> str:
    """Closed until it is clicked or a link leads into it, so a browser need not lay it out. Both texts are HTML."""
    return f'<details><summary>{summary}</summary><div id="{anchor}">{content}</div></details>'


def suffix_of(path: PathLike, *allowed: str) -> str:
    if (suffix := Path(path).suffix.lower()) not in allowed:
        raise InputError(f"cannot write {path}: its name must end in {' or '.join(allowed)}")
    return suffix
