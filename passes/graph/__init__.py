"""Passes that keep a graph standard ONNX."""

from npulab.passes.base import Engine, Pass, Stage
from npulab.passes.graph.add_zero import AddZero
from npulab.passes.graph.algebra import Algebra
from npulab.passes.graph.attention import Attention
from npulab.passes.graph.broadcasts import Broadcasts
from npulab.passes.graph.casts import Casts
from npulab.passes.graph.common_subexpressions import CommonSubexpressions
from npulab.passes.graph.constant_branches import ConstantBranches
from npulab.passes.graph.dead_code import DeadCode
from npulab.passes.graph.fold_affine import FoldAffine
from npulab.passes.graph.fold_constants import FoldConstants
from npulab.passes.graph.fold_pad import FoldPad
from npulab.passes.graph.gelu import Gelu
from npulab.passes.graph.gemm import Gemm
from npulab.passes.graph.identities import Identities
from npulab.passes.graph.inline_functions import InlineFunctions
from npulab.passes.graph.norms import Norms
from npulab.passes.graph.reshapes import Reshapes
from npulab.passes.graph.shape_arithmetic import ShapeArithmetic
from npulab.passes.graph.slices import Slices
from npulab.passes.graph.softmax import Softmax
from npulab.passes.graph.transposes import Transposes

# Each runs once, so the order matters. Broadcasts go before folding can turn them into large constants.
_CLEAN_UP = (
    ShapeArithmetic(),
    Broadcasts(),
    FoldConstants(),
    ConstantBranches(),
    Identities(),
    Casts(),
    CommonSubexpressions(),
)
# These come before the passes that would regroup their pieces.
_RECOVERY = (Norms(), Gelu(), Softmax())
_CHAINS = (Reshapes(), Transposes(), Slices(), Algebra())
_INTO_LAYERS = (FoldPad(), Gemm(), FoldAffine(), AddZero())

ENGINES = (
    Engine(
        "graph",
        {
            Stage.INITIALIZE: [DeadCode()],
            Stage.ORIGINAL_GRAPH: (*_CLEAN_UP, *_RECOVERY, *_CHAINS, Attention(), *_INTO_LAYERS),
        },
    ),
)
# Passes that no engine runs, but a user may ask for.
OPTIONAL: tuple[Pass, ...] = (InlineFunctions(),)
