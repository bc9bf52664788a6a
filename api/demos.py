"""Small built-in models with seeded random weights, spelled as an exporter would, so that passes have work to do."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from npulab.ir import Graph, GraphBuilder, Value
from npulab.support.errors import InputError


class _Layers:
    def __init__(self, name: str) -> None:
        self.builder = GraphBuilder(name)
        self.random = np.random.default_rng(0)

    def op(self, path: str, op: str, *inputs: Any, **attrs: Any) -> Any:
        return self.builder.op(op, *inputs, name=f"{path}/{op}", **attrs)

    def weight(self, name: str, *shape: int, mean: float = 0, spread: float = 0.1) -> Value:
        return self.builder.constant(self.random.normal(mean, spread, shape), "float32", name=name)

    def linear(self, path: str, x: Value, takes: int, gives: int) -> Any:
        product = self.op(path, "MatMul", x, self.weight(f"{path}.weight", takes, gives, spread=takes**-0.5))
        return self.op(path, "Add", product, self.weight(f"{path}.bias", gives))

    def layer_norm(self, path: str, x: Value, width: int) -> Any:
        centred = self.op(path, "Sub", x, self.op(path, "ReduceMean", x, [-1]))
        variance = self.op(path, "ReduceMean", self.op(path, "Pow", centred, 2.0), [-1])
        normal = self.op(path, "Div", centred, self.op(path, "Sqrt", self.op(path, "Add", variance, 1e-5)))
        scaled = self.op(path, "Mul", normal, self.weight(f"{path}.weight", width, mean=1))
        return self.op(path, "Add", scaled, self.weight(f"{path}.bias", width))

    def gelu(self, path: str, x: Value) -> Any:
        gate = self.op(path, "Add", self.op(path, "Erf", self.op(path, "Div", x, math.sqrt(2))), 1.0)
        return self.op(path, "Mul", self.op(path, "Mul", x, gate), 0.5)

    def reshape(self, path: str, x: Value, kept: int, *sizes: int) -> Any:
        """Keep the leading axes, whose sizes are read at run time."""
        found = [self.op(path, "Gather", self.op(path, "Shape", x), axis) for axis in range(kept)]
        shape = self.op(path, "Concat", *(self.op(path, "Unsqueeze", size, [0]) for size in found), sizes, axis=0)
        return self.op(path, "Reshape", x, shape)

    def attention(self, path: str, x: Value, width: int, heads: int) -> Any:
        def project(name: str) -> Any:
            split = self.reshape(path, self.linear(f"{path}.{name}", x, width, width), 2, heads, width // heads)
            return self.op(path, "Transpose", split, perm=(0, 2, 1, 3))

        query, key, value = map(project, ("query", "key", "value"))
        scores = self.op(path, "MatMul", query, self.op(path, "Transpose", key, perm=(0, 1, 3, 2)))
        scores = self.op(path, "Div", scores, self.op(path, "Sqrt", float(width // heads)))
        mixed = self.op(path, "MatMul", self.op(path, "Softmax", scores, axis=-1), value)
        joined = self.reshape(path, self.op(path, "Transpose", mixed, perm=(0, 2, 1, 3)), 2, width)
        return self.linear(f"{path}.out", joined, width, width)

    def conv_norm(self, path: str, x: Value, takes: int, gives: int, size: int, stride: int = 1) -> Any:
        weight = self.weight(f"{path}.weight", gives, takes, size, size, spread=(takes * size * size) ** -0.5)
        y = self.op(path, "Conv", x, weight, kernel_shape=(size, size), pads=(size // 2,) * 4, strides=(stride,) * 2)
        means = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}
        statistics = [self.weight(f"{path}.norm.{name}", gives, mean=mean) for name, mean in means.items()]
        return self.op(f"{path}.norm", "BatchNormalization", y, *statistics)


def _mlp(net: _Layers) -> Graph:
    x = net.builder.input("x", "float32", ("batch", 64))
    x = net.gelu("act1", net.layer_norm("norm", net.linear("fc1", x, 64, 128), 128))
    x = net.op("act2", "Relu", net.linear("fc2", net.op("dropout", "Identity", x), 128, 128))
    return net.builder.build(logits=net.linear("head", x, 128, 10))


def _cnn(net: _Layers) -> Graph:
    x = net.builder.input("image", "float32", ("batch", 3, 32, 32))
    x = net.op("stem", "Relu", net.conv_norm("stem", x, 3, 16, 3))
    x = net.op("stem", "MaxPool", x, kernel_shape=(2, 2), strides=(2, 2))
    y = net.op("block.conv1", "Relu", net.conv_norm("block.conv1", x, 16, 32, 3, stride=2))
    y = net.conv_norm("block.conv2", y, 32, 32, 3)
    x = net.op("block", "Relu", net.op("block", "Add", y, net.conv_norm("block.shortcut", x, 16, 32, 1, stride=2)))
    x = net.reshape("flatten", net.op("pool", "GlobalAveragePool", x), 1, 32)
    weight, bias = net.weight("head.weight", 10, 32, spread=32**-0.5), net.weight("head.bias", 10)
    return net.builder.build(logits=net.op("head", "Gemm", x, weight, bias, transB=1))


def _transformer(net: _Layers) -> Graph:
    x = net.builder.input("x", "float32", ("batch", 32, 64))
    x = net.op("residual1", "Add", x, net.attention("attention", net.layer_norm("norm1", x, 64), 64, heads=4))
    hidden = net.gelu("mlp.act", net.linear("mlp.up", net.layer_norm("norm2", x, 64), 64, 256))
    return net.builder.build(y=net.op("residual2", "Add", x, net.linear("mlp.down", hidden, 256, 64)))


DEMOS: dict[str, Callable[[_Layers], Graph]] = {"cnn": _cnn, "mlp": _mlp, "transformer": _transformer}


def demo(name: str) -> Graph:
    """The model that `npulab.load("demo:NAME")` gives. Its batch size is the symbol "batch"."""
    name = name.removeprefix("demo:")
    if name not in DEMOS:
        raise InputError(f"there is no demo {name!r}; choose {', '.join(f'demo:{each}' for each in DEMOS)}")
    return DEMOS[name](_Layers(name))
