"""Builds a decoder from the few, large ops that it is deployed as. Nodes and weights have transformers' names."""

from __future__ import annotations

from typing import Any

from npulab.frontends.config.architecture import Architecture, Mixture
from npulab.frontends.config.checkpoint import EMBEDDINGS, Checkpoint
from npulab.frontends.config.quantizing import Precision
from npulab.ir import Array, DType, Graph, GraphBuilder, TensorType, Value, dims
from npulab.ir.contrib.experts import EXPERTS
from npulab.ir.contrib.linear import Rows
from npulab.ir.core.dtypes import FLOAT32, INT64

BATCH, LENGTH, PAST_LENGTH = "batch_size", "sequence_length", "past_sequence_length"
ROUTER = "gate"
_CACHED = ("key", "value")


def cache_inputs(layer: int) -> list[str]:
    return [f"past_key_values.{layer}.{part}" for part in _CACHED]


def decoder(
    model: Architecture, precision: Precision, checkpoint: Checkpoint | None, *, cache: bool, last_token: bool
) -> Graph:
    return _Decoder(model, precision, checkpoint, cache).graph(last_token)


class _Decoder:
    def __init__(self, model: Architecture, precision: Precision, checkpoint: Checkpoint | None, cache: bool) -> None:
        self.model, self.precision, self.checkpoint, self.dtype = model, precision, checkpoint, precision.activations
        self.b = GraphBuilder(model.name)
        self.ids = self.b.input("input_ids", INT64, (BATCH, LENGTH))
        shape = BATCH, model.key_value_heads, PAST_LENGTH, model.head_dim
        self.past = [
            [self.b.input(name, self.dtype, shape) for name in cache_inputs(layer) if cache]
            for layer in range(len(model.layers))
        ]
        self.present: list[Value] = []
        self.cos, self.sin = self._angles()

    def graph(self, last_token: bool) -> Graph:
        model, op = self.model, self._op
        table = self._weight(EMBEDDINGS, model.vocabulary, model.hidden)
        x = op("embed_tokens", "Gather", table, self.ids)
        for index, mixture in enumerate(model.layers):
            name = f"layers.{index}"
            attended = self._attention(f"{name}.self_attn", self._norm(f"{name}.input_layernorm", x), index)
            x = op(f"{name}.self_attn.residual", "Add", x, attended)
            normed = self._norm(f"{name}.post_attention_layernorm", x)
            fed = self._mixture(f"{name}.mlp", normed, mixture) if mixture else self._dense(f"{name}.mlp", normed)
            x = op(f"{name}.mlp.residual", "Add", x, fed)
        if last_token:
            x = op("last_token", "Slice", x, [-1], [dims.LARGEST_SIZE], [1])
        return self.b.build(self._logits(self._norm("norm", x), table), *self.present)

    def _angles(self) -> list[Value]:
        """The cosine and sine for each token and pair of features. Angles need float32, whatever the model's type."""
        op = self._op
        sizes = op("positions/sizes", "Shape", self.ids)
        start: Value | int = 0
        end = op("positions/count", "Gather", sizes, 1)
        if self.past[0]:
            start = op("positions/start", "Gather", op("positions/cache", "Shape", self.past[0][0]), 2)
            end = op("positions/end", "Add", start, end)
        positions = op("positions", "Expand", op("positions/range", "Range", start, end, 1), sizes)
        column = self._cast("rotary_emb/positions", op("positions/column", "Unsqueeze", positions, [2]), FLOAT32)
        speeds = self.b.constant(self.model.rope.frequencies(self.model.head_dim), name="rotary_emb.inv_freq")
        angles = op("rotary_emb/angles", "Mul", column, speeds)
        waves = (op(f"rotary_emb/{wave.lower()}", wave, angles) for wave in ("Cos", "Sin"))
        return [self._cast(f"{wave.name}/narrow", wave, self.dtype) for wave in waves]

    def _attention(self, name: str, x: Value, layer: int) -> Value:
        model, rows = self.model, Rows(self.b, x, f"{name}.qkv_proj")
        counts = {"q": model.heads, "k": model.key_value_heads, "v": model.key_value_heads}
        q, k, v = (self._linear(f"{name}.{n}_proj", rows, model.hidden, counts[n] * model.head_dim) for n in counts)
        operands = self._placed(f"{name}.q", q, counts["q"]), self._placed(f"{name}.k", k, counts["k"]), v, None
        results = [name, *(f"present.{layer}.{part}" for part in _CACHED if self.past[layer])]
        attrs = {"is_causal": 1, "q_num_heads": counts["q"], "kv_num_heads": counts["k"]}
        y, *present = self.b.add("Attention", [*operands, *self.past[layer]], attrs, name=name, outputs=results).outputs
        self.present += present
        name = f"{name}.o_proj"
        return self._linear(name, Rows(self.b, y, name), model.heads * model.head_dim, model.hidden)

    def _placed(self, name: str, x: Value, heads: int) -> Value:
        """Queries or keys that tell their positions."""
        if self.model.norms_heads:
            apart = self._op(f"{name}_norm/heads", "Reshape", x, [0, 0, heads, self.model.head_dim])
            normed = self._norm(f"{name}_norm", apart, self.model.head_dim)
            x = self._op(f"{name}_norm/merged", "Reshape", normed, [0, 0, heads * self.model.head_dim])
        return self._op(f"{name}_rotary", "RotaryEmbedding", x, self.cos, self.sin, num_heads=heads)

    def _dense(self, name: str, x: Value) -> Value:
        hidden, inner, rows = self.model.hidden, self.model.inner, Rows(self.b, x, f"{name}.gate_up_proj")
        gate, up = (self._linear(f"{name}.{part}_proj", rows, hidden, inner) for part in ("gate", "up"))
        gated = self._op(f"{name}.gated", "Mul", self._op(f"{name}.act_fn", "Swish", gate), up)
        return self._linear(f"{name}.down_proj", Rows(self.b, gated, f"{name}.down_proj"), inner, hidden)

    def _mixture(self, name: str, x: Value, mixture: Mixture) -> Value:
        op, router, hidden = self._op, f"{name}.{ROUTER}", self.model.hidden
        scores = op(router, "MatMul", x, self._matrices(router, hidden, mixture.experts))
        odds = op(f"{router}/softmax", "Softmax", self._cast(f"{router}/wide", scores, FLOAT32))
        shares, chosen = self.b.op("TopK", odds, [mixture.chosen], name=f"{router}/top")
        if mixture.normalizes:
            shares = op(f"{router}/shares", "Div", shares, op(f"{router}/total", "ReduceSum", shares, [-1]))
        shapes = {"gate": (hidden, mixture.inner), "up": (hidden, mixture.inner), "down": (mixture.inner, hidden)}
        stacks = [self._projection(f"{name}.experts.{part}_proj", mixture.experts, *shapes[part]) for part in shapes]
        weights, scales = zip(*stacks)
        operands = x, chosen, self._cast(f"{router}/narrow", shares, self.dtype), *weights, *scales
        return op(f"{name}.experts", EXPERTS, *operands, block_size=self.precision.block_size)

    def _logits(self, x: Value, table: Value) -> Value:
        model, op = self.model, self._op
        if not model.ties_embeddings:
            return op(
                "lm_head", "MatMul", x, self._matrices("lm_head", model.hidden, model.vocabulary), outputs=["logits"]
            )
        # Gemm reads the table as it lies, so that no pass makes a transposed copy of it.
        flat = op("lm_head", "Gemm", op("lm_head/rows", "Reshape", x, [-1, model.hidden]), table, transB=1)
        shape = op("lm_head/shape", "Concat", op("lm_head/tokens", "Shape", x, end=2), [model.vocabulary], axis=0)
        return op("lm_head/logits", "Reshape", flat, shape, outputs=["logits"])

    def _norm(self, name: str, x: Value, width: int | None = None) -> Value:
        scale = self._weight(f"{name}.weight", width or self.model.hidden)
        return self._op(name, "RMSNormalization", x, scale, epsilon=self.model.epsilon)

    def _linear(self, name: str, rows: Rows, inputs: int, outputs: int) -> Value:
        y = rows.times(name, *self._projection(name, inputs, outputs), self.precision.block_size)
        if name.rpartition(".")[2] not in self.model.biased:
            return y
        return self._op(f"{name}/bias", "Add", y, self._weight(f"{name}.bias", outputs))

    def _projection(self, name: str, *shape: int) -> tuple[Value, Value | None]:
        """A weight that is quantized if the model is, and then its scale."""
        if (quantized := self.precision.quantized) is None:
            return self._matrices(name, *shape), None
        stored: tuple[Any, Any] = TensorType(quantized, shape), self.precision.scale_type(shape)
        if self.checkpoint:
            stored = self.precision.quantize(self.checkpoint.matrices(name, shape))
        return self.b.constant(stored[0], name=f"{name}.weight"), self.b.constant(stored[1], name=f"{name}.scale")

    def _matrices(self, name: str, *shape: int) -> Value:
        array = self.checkpoint.matrices(name, shape) if self.checkpoint else None
        return self._constant(f"{name}.weight", shape, array)

    def _weight(self, name: str, *shape: int) -> Value:
        return self._constant(name, shape, self.checkpoint.read(name, shape) if self.checkpoint else None)

    def _constant(self, name: str, shape: tuple[int, ...], array: Array | None) -> Value:
        if array is None:
            return self.b.constant(TensorType(self.dtype, shape), name=name)
        return self.b.constant(array, self.dtype, name=name)

    def _cast(self, name: str, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self._op(name, "Cast", x, to=dtype)

    def _op(self, name: str, op: str, *operands: Any, **attrs: Any) -> Value:
        result: Value = self.b.op(op, *operands, name=name, **attrs)
        return result
