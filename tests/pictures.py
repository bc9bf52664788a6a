"""Graphs to draw, and readers of what was drawn."""

import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np

import npulab

SVG = "{http://www.w3.org/2000/svg}"
ODD_NAMES = ["<script>x</script>", '"><img src=x>', r"$\nope{$", "a&b]]>\x1b[2J\x00", "_é层\ud800"]


def stack(layers, named=True):
    """Residual layers of eight nodes, which all read one mask."""
    b = npulab.GraphBuilder("stack")
    x, mask = b.input("x", "float32", (4, 16)), b.input("mask", "float32", (4, 16))
    for layer in range(layers):
        y = x
        for part in ("attention", "mlp"):
            for op, more in (("MatMul", [np.eye(16, dtype=np.float32)]), ("Relu", []), ("Mul", [mask]), ("Add", [x])):
                y = b.op(op, y, *more, name=f"/model/layers.{layer}/{part}/{op}" if named else None)
        x = y
    return b.build(y=x)


def oddly_named(name):
    b = npulab.GraphBuilder(name)
    x = b.op("Identity", b.input(f"{name}0", "float32", (64, 64)), name=f"{name}1")
    return b.build(b.op("Relu", b.op("MatMul", x, x, name=name), name=f"{name}2"))


def texts(svg):
    return ["".join(each.itertext()) for each in ElementTree.fromstring(svg).iter(f"{SVG}text")]


def panels(svg):
    """For each side of a picture, the lines of each box."""
    return [
        [
            ["".join(line.itertext()) for line in box.findall(f"{SVG}text")]
            for box in side.iter(f"{SVG}g")
            if box is not side
        ]
        for side in ElementTree.fromstring(svg).findall(f"{SVG}g")
    ]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)
        self.rows = [
            [re.sub("<.*?>", "", cell) for cell in re.findall("<td.*?>(.*?)</td>", row)]
            for row in re.findall("<tr.*?</tr>", html.partition("<tbody>")[2].partition("</table>")[0])
        ]

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def all(self, attribute):
        return [attrs[attribute] for _, attrs in self.tags if attribute in attrs]

    def assert_self_contained(self):
        assert not {"script", "link", "iframe"} & {tag for tag, _ in self.tags}
        assert all(source.startswith("data:image/") for source in self.all("src"))
        assert set(self.all("href")) <= {f"#{anchor}" for anchor in self.all("id")}
        assert len(set(self.all("id"))) == len(self.all("id"))
