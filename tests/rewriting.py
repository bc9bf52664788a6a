"""Shows a graph before and after a pass, and holds the two to the same results in onnxruntime."""

import itertools

import numpy as np
import onnx
import onnxruntime

import npulab
from npulab.frontends.onnx import to_onnx
from npulab.ir import OPS, verify
from npulab.passes import Context

SIZES = (0, 1, 2, 3, 7)
SCALES = (1, 1e-3, 300)


def parse(text, opset=23):
    """A model from ONNX's text syntax, less its header. A constant `W = {?}` is filled with positive numbers."""
    rng = np.random.default_rng(0)
    pieces = text.split("{?}")
    for index, piece in enumerate(pieces[:-1]):
        shape = piece[piece.rindex("[") + 1 : piece.rindex("]")].split(",")
        pieces[index] += "{" + ",".join(f"{x:.3f}" for x in rng.uniform(0.3, 2, np.prod(list(map(int, shape))))) + "}"
    return onnx.parser.parse_model(f'<ir_version: 11, opset_import: ["" : {opset}]> test {"".join(pieces)}')


def formula(graph):
    """The outputs as nested calls. A small constant is spelled out, and a larger one shows its shape."""

    def spell(value):
        if value is None:
            return "_"
        if value.data is not None:
            is_small = value.data.size == 1 or (value.data.size <= 8 and value.dtype.kind == "i")
            numbers = np.round(value.data.astype(float), 4) if value.dtype.kind == "f" else value.data
            return str(numbers.tolist()) if is_small else f"const{list(value.shape)}"
        node = graph.producers.get(value.name)
        if node is None:
            return value.name
        defaults = {name: each.default for name, each in OPS[node.op].attributes.items()} if node.op in OPS else {}
        attrs = [
            f"{name}={f'{item:.3g}' if isinstance(item, float) else list(item) if isinstance(item, tuple) else item}"
            for name, item in node.attrs.items()
            if name not in node.subgraphs and not np.array_equal(item, defaults.get(name))
        ]
        call = f"{node.op}({', '.join([*map(spell, node.inputs), *attrs])})"
        return call if len(node.outputs) == 1 else f"{call}.{[each.name for each in node.outputs].index(value.name)}"

    return "; ".join(map(spell, graph.outputs))


def session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def aimed_inputs(graph, sizes=SIZES, scales=SCALES):
    """Every mix of sizes for the symbols, with floats of several magnitudes and integers from all of their range."""
    rng = np.random.default_rng(0)
    for chosen in itertools.product(sizes, repeat=len(graph.symbols)):
        bound = dict(zip(graph.symbols, chosen))
        for scale in scales:
            feeds = {}
            for value in graph.inputs:
                shape = [size if isinstance(size, int) else bound.get(size, 2) for size in value.shape]
                if value.dtype.kind in "iu" and scale > 1:
                    limits = np.iinfo(value.dtype)
                    array = rng.integers(limits.min, limits.max, shape, value.dtype)
                else:
                    array = rng.standard_normal(shape) * (scale if value.dtype.kind == "f" else 2)
                feeds[value.name] = np.asarray(array > 0 if value.dtype == bool else array).astype(value.dtype)
            yield feeds


def assert_same_results(model, after, inputs, *, exact=False, tolerance=1e-5):
    """Inputs that the original rejects prove nothing, but it must accept one."""
    sessions, compared = (session(model), session(to_onnx(after))), 0
    assert [each.name for each in sessions[1].get_outputs()] == [each.name for each in model.graph.output]
    for feeds in inputs:
        try:
            wanted = sessions[0].run(None, feeds)
        except Exception:
            continue
        compared += 1
        for expected, actual in zip(wanted, sessions[1].run(None, feeds), strict=True):
            largest = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0)
            if exact or expected.dtype.kind != "f":
                np.testing.assert_array_equal(actual, expected, strict=True)
            else:
                np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest, strict=True)
    assert compared


def assert_rewrites(passes, before, after, **options):
    """`after` is the formula that the passes must leave, or None where they must leave the graph alone."""
    model = parse(before)
    graph = original = npulab.load(model)
    for each in passes:
        graph = each.run(graph, Context())
        verify(graph)
    if after is None:
        assert graph is original, formula(graph)
        return
    assert formula(graph) == after
    assert_same_results(model, graph, aimed_inputs(original, **options), exact=all(each.exact for each in passes))
