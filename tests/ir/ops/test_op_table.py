"""The table in docs/ops.md is made from the op definitions. Run this file as a script to write it again."""

import re
from pathlib import Path

import onnx

from npulab.frontends.onnx import contrib
from npulab.ir import OPS, Trait

PAGE = Path(__file__).parents[3] / "docs" / "ops.md"
MARKER = "<!-- The rest is generated: uv run python tests/ir/ops/test_op_table.py -->\n"
TENSOR_OPS = {name: op for name, op in sorted(OPS.items()) if op.level == "graph" and Trait.DECOMPOSED not in op.traits}


def operand(op, index):
    name = f"**{op.operands[index]}**" if index in op.static else op.operands[index]
    return name + ("..." if op.variadic and index == len(op.operands) - 1 else "?" if index >= op.required else "")


def table():
    alike = {}
    for name, op in TENSOR_OPS.items():
        cells = (
            ", ".join(operand(op, index) for index in range(len(op.operands))),
            ", ".join(f"`{attribute}`" for attribute in op.attributes),
            ", ".join(trait.name.lower() for trait in op.traits),
        )
        alike.setdefault(cells, []).append(name if op.standard else f"{name} (not in ONNX)")
    rows = [f"| {' | '.join([', '.join(names), *cells])} |" for cells, names in alike.items()]
    return "\n".join(["", "| op | operands | attributes | traits |", "|---|---|---|---|", *rows, ""])


def test_the_table_is_current():
    assert PAGE.read_text().partition(MARKER)[2] == table(), f"run: uv run python {__file__}"


def test_the_page_names_each_of_onnxruntimes_ops():
    section = PAGE.read_text().partition("## onnxruntime's own ops")[2].partition("\n## ")[0]
    assert {op.rpartition(".")[2] for op in filter(contrib.defines, OPS)} <= set(re.findall(r"\w+", section))


def test_operands_and_attributes_are_those_of_the_newest_onnx_schema():
    for name, op in TENSOR_OPS.items():
        if op.standard and not any(attribute.kind == "Graph" for attribute in op.attributes.values()):
            schema = onnx.defs.get_schema(name)
            assert (len(op.operands), op.attributes.keys()) == (len(schema.inputs), schema.attributes.keys()), name
            for key, attribute in op.attributes.items():
                default = schema.attributes[key].default_value
                if default.type in (default.INT, default.FLOAT) and attribute.kind != "DType":
                    assert attribute.default == onnx.helper.get_attribute_value(default), f"{name}.{key}"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARKER)[0] + MARKER + table())
