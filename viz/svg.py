"""Boxes and edges as SVG. It has no script, style sheet or id, so any number of them can share a page."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from textwrap import wrap

from rich.cells import cell_len

from npulab.support.text import printable
from npulab.viz.layout import Layout, Spot, lay_out

_FONT = "DejaVu Sans Mono,Menlo,Consolas,monospace"
_CELL, _LINE = 6.65, 14  # of that font at 11 px
_PADDING, _MARGIN = 8, 12
_INK, _FAINT, _EDGE, ALARM = "#1b1f24", "#59636e", "#7d8590", "#c40f1e"
# Fill and outline.
STYLES = {
    "plain": ("#f6f8fa", "#8c959f"),
    "cube": ("#dbeafe", "#3b73b9"),
    "reduction": ("#dcf5ee", "#2f8f78"),
    "kernel": ("#ffedd5", "#c2701c"),
    "no task": ("#ffffff", "#2f8f78"),
    "folded": ("#ede9fe", "#7c62c9"),
    "port": ("#ffffff", "#8c959f"),
    "removed": ("#ffe0e0", "#d1484f"),
    "added": ("#d3f5d9", "#2a8a42"),
    "changed": ("#fff1b8", "#b08800"),
}


@dataclass(frozen=True)
class Box:
    title: str
    aside: str = ""  # faint, beside the title
    details: tuple[str, ...] = ()  # faint lines
    results: tuple[str, ...] = ()
    style: str = "plain"
    tooltip: str = ""
    alarm: str = ""
    link: str = ""  # an id in the same page


@dataclass(frozen=True)
class Panel:
    title: str
    boxes: Sequence[Box]
    # Each leads to a later box. True marks a control edge.
    edges: Mapping[tuple[int, int], bool]


def clip(text: object, most: int, keep_end: bool = False) -> str:
    shown = printable(text)
    return shown if len(shown) <= most else f"…{shown[1 - most :]}" if keep_end else f"{shown[: most - 1]}…"


def render(panels: Sequence[Panel], captions: Sequence[str] = ()) -> str:
    """The panels side by side, under the captions."""
    lines = [line for caption in captions for line in wrap(clip(caption, 600), 110)]
    parts = [_text(_MARGIN, _MARGIN + _LINE * at, line, _FAINT) for at, line in enumerate(lines)]
    top = _MARGIN + _LINE * len(lines) + _PADDING * bool(lines)
    left, height = float(_MARGIN), 0.0
    for panel in panels:
        layout, title = lay_out([_size(box) for box in panel.boxes], panel.edges), clip(panel.title, 110)
        parts.append(_text(left, top, title, _INK, ' font-weight="bold"'))
        parts.append(f'<g transform="translate({left:.0f} {top + 2 * _LINE})">')
        parts += [*_edges(layout, panel.edges), *map(_box, panel.boxes, layout.boxes), "</g>"]
        left += max(layout.width, _CELL * cell_len(title)) + 4 * _MARGIN
        height = max(height, top + 2 * _LINE + layout.height + _MARGIN)
    width = max([left - 3 * _MARGIN, *(_CELL * cell_len(line) + 2 * _MARGIN for line in lines)])
    size = f'width="{width:.0f}" height="{height:.0f}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width:.0f} {height:.0f}" '
        f'font-family="{_FONT}" font-size="11"><rect {size} fill="#fff"/>'
    )
    return "".join([opening, *parts, "</svg>"])


def _safe(text: str) -> str:
    return escape(printable(text))


def _text(x: float, top: float, text: str, colour: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{top + 11:.0f}" fill="{colour}"{more}>{_safe(text)}</text>'


def _lines(box: Box) -> list[tuple[str, str]]:
    lines = [*((line, _FAINT) for line in box.details), *((line, _INK) for line in box.results), (box.alarm, ALARM)]
    return [(printable(line), colour) for line, colour in lines if line]


def _size(box: Box) -> tuple[float, float]:
    lines = [printable(f"{box.title} {box.aside}".rstrip()), *(line for line, _ in _lines(box))]
    return _CELL * max(map(cell_len, lines)) + 2 * _PADDING, _LINE * len(lines) + _PADDING


def _box(box: Box, spot: Spot) -> str:
    fill, outline = STYLES[box.style]
    stroke = f'stroke="{ALARM}" stroke-width="3"' if box.alarm else f'stroke="{outline}"'
    dashes = ' stroke-dasharray="4 2"' * (box.style == "no task")
    size = f'width="{spot.width:.0f}" height="{spot.height:.0f}" rx="{12 if box.style == "port" else 3}"'
    behind = f'<rect x="3" y="3" {size} fill="{fill}" stroke="{outline}"/>' * (box.style == "folded")
    aside = f' <tspan fill="{_FAINT}" font-weight="normal">{_safe(box.aside)}</tspan>' * bool(box.aside)
    parts = [
        f'<g transform="translate({spot.x - spot.width / 2:.0f} {spot.y:.0f})">',
        f"<title>{_safe(clip(box.tooltip, 500))}</title>" * bool(box.tooltip),
        f'{behind}<rect {size} fill="{fill}" {stroke}{dashes}/>',
        f'<text x="{_PADDING}" y="15" fill="{_INK}" font-weight="bold">{_safe(box.title)}{aside}</text>',
        *(_text(_PADDING, 4 + _LINE * at, line, colour) for at, (line, colour) in enumerate(_lines(box), 1)),
        "</g>",
    ]
    return f'<a href="#{escape(box.link)}">{"".join(parts)}</a>' if box.link else "".join(parts)


def _edges(layout: Layout, is_control: Mapping[tuple[int, int], bool]) -> Iterator[str]:
    spots = [*layout.boxes, *layout.lanes]
    tops = {spot.row: spot for spot in sorted(spots, key=lambda spot: spot.height)}  # the tallest of each row
    carries_data = set(layout.boxes)
    for spot in sorted(layout.lanes, key=lambda lane: -lane.row):
        if any(o in carries_data and (o.is_lane or not is_control[spot.box, o.box]) for o in spot.below):
            carries_data.add(spot)
    solid: list[str] = []
    dashed: list[str] = []
    heads = []
    for lower in spots:
        ends = sorted(lower.above, key=lambda upper: upper.x)
        pitch = min(18, lower.width / (len(ends) + 1))
        for at, upper in enumerate(ends):
            x, end = upper.x, lower.x + pitch * (at - (len(ends) - 1) / 2)
            # An edge bends between the rows only, so it never cuts a taller neighbour.
            leaves, arrives = tops[upper.row].y + tops[upper.row].height, tops[lower.row].y - 4 * (not lower.is_lane)
            middle, last = (leaves + arrives) / 2, lower.y + (lower.height if lower.is_lane else -4)
            bend = f"C{x:.0f} {middle:.0f} {end:.0f} {middle:.0f} {end:.0f} {arrives:.0f}"
            waits = lower not in carries_data if lower.is_lane else is_control[upper.box, lower.box]
            path = f"M{x:.0f} {upper.y + upper.height:.0f}V{leaves:.0f}{bend}V{last:.0f}"
            (dashed if waits else solid).append(path)
            if not lower.is_lane:
                heads.append(f"M{end:.0f} {lower.y:.0f}l-3-6h6z")
    line = f'fill="none" stroke="{_EDGE}"'
    for paths, look in ((solid, line), (dashed, f'{line} stroke-dasharray="3 3"'), (heads, f'fill="{_EDGE}"')):
        if paths:
            yield f'<path d="{"".join(paths)}" {look}/>'
