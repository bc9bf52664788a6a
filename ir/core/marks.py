"""The names of marks that more than one folder reads."""

# On nodes. The spellings are CANN's.
NO_TASK = "_no_task"
CONTINUOUS_INPUT = "_no_padding_continuous_input"
CONTINUOUS_OUTPUT = "_no_padding_continuous_output"
OUTPUT_REUSES_INPUT = "_output_reuse_input"
REUSE_DIM = "_reuse_input_on_dim_index"
# On a write to a cache: (input, output) positions where the result is the operand's own buffer, so only new rows move.
IN_PLACE = "in_place"

# On an opaque node, the results whose dtype the file does not settle. It is true on the nodes behind those.
GUESSED = "guessed_dtype"
# On an opaque node of an op that has a definition: the forms that it takes, which the definition leaves out.
LEFT_OUT = "left_out"

# On values: the byte offset that the memory plan gave.
OFFSET = "offset"
# On a constant without data that a pass folded: the graph, without inputs, that would compute it from others.
RECIPE = "recipe"

# On graphs.
OPSET = "opset"  # the ONNX opset of the source
OPSET_LIMIT = "opset_limit"  # the newest opset that the user allows, where that is not the source's
ONNX = "onnx"  # what the source said about itself. An opaque node has an attribute of this name too
DEFAULTS = "defaults"  # for each input that may be left out, the array that it then takes
MADE_FOR = "made_for"  # on a decomposition: the attributes for which it was made
CONTRIB = "contrib"  # on a decomposition: it is that of an op that onnxruntime has, so a file needs no function for it
STANDARD = "standard"  # on a decomposition: it is the IR's own for one of ONNX's ops, whose traits the node then has
WIRING_FAULTS = "wiring_faults"  # bad edges that no graph can express, kept for the verifier to report
