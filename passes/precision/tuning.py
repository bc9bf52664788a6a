"""Every number that tunes the conversion, with its reason."""

# A value is narrowed only if this many times its largest sample fits. Even a square then allows 2.8 times the input.
# Likewise a guard is held only if it is this many times the smallest number, which rounds it by 6% at most.
HEADROOM = 8
# Without a stated error, about five rounding units.
USUAL_ERROR = {"float16": 5e-3, "bfloat16": 4e-2}
# The masks that meet in one sum share this part of the range, and the scores get the rest. One mask then lies
# midway between two powers of two, where it swallows the largest scores of either sign, as it does in float32.
MASKS_SHARE = 0.75
# A mask that is scaled by less than this may no longer hide anything.
LEAST_MASK_SCALE = 1 / 32
# A smaller table is not worth a Cast to store it once.
LEAST_WEIGHT_SIZE = 256
# Random directions in which the outputs are differentiated. They only rank the nodes; whole runs decide.
DIRECTIONS = 4
# The error that a node is taken to add where none was seen, in rounding units. So every node is kept in the end.
UNSEEN_ERROR = 1e-3
# The price of error rises by this factor from one candidate to the next.
PRICE_STEP = 1.2
# Keeping a node costs at least this share of a Cast, so that of two sets with one latency the smaller wins.
KEEPING_SHARE = 0.25
# Sets of random inputs, where the user gives none.
RANDOM_SAMPLES = 3
# Other tokens on which the ranges are taken too, in at most so many runs of a sample's shape. That takes a few seconds.
TOKENS = 1024
TOKEN_RUNS = 32
