"""Every number that tunes the checker, with its reason."""

# The noise band

# A one-sided overflow is a fault on inputs of these magnitudes; outside them, honest rewrites overflow too.
SMALLEST_ORDINARY, LARGEST_ORDINARY = 1e-7, 1.5e5
# A flip that one perturbation in two causes is then missed once in 65,000 times.
PERTURBED_RUNS = 16
# So few runs do not find the largest move that rounding can cause.
SAFETY = 3.0
# A constant moves by this many rounding units, since a fold rounds more than once.
NUDGE = 2.0
# Bits that a perturbed run drops from a float64: a few for float64's own rounding, or all that float32 lacks.
FLOAT64_BITS, FLOAT32_BITS = 5, 29
# Runtimes differ among themselves by up to about this many rounding units of the largest value.
CLOSE = 16
# An error or a band of this share of the result says nothing about rounding any more.
GROSS = 0.02
# An error of this share of the result leaves no digit of it.
RUINED = 0.25
# A graph rounds far worse than another if it loses four more bits, on three inputs in a row. Luck all but never does.
FAR_WORSE = 16.0
# Honest rounding flips no more than this share of a result's elements.
FEW_FLIPS = 1 / 16
# What persists when the inputs move by these shares is no accident of one rounding, or of a value at a dtype's edge.
NEARBY = (0.03, -0.03)
# Elements this many times larger than the others are a mask's, and set no scale for them.
MASK_FACTOR = 256
# In a result, a mask is at least so large, as -1e3 is with a score added, and so many times the rest. Padding, a causal
# mask and their sum give it up to so many different values.
LEAST_MASK, MASK_GAP, MASK_LEVELS = 500.0, 16, 3
# From this factor on, a loss of accuracy is worth a warning, and a pass must declare it.
LARGE_ACCURACY_LOSS = 100.0

# The cost of a run, in rough seconds. Costs share out the work and no clock does, so verdicts are repeatable.

A_STEP, AN_ELEMENT, A_PRODUCT, A_COMPILE, A_COMPARED_ELEMENT = 1e-4, 2e-9, 4e-11, 0.04, 1e-7
# Two sides, each declared and wide.
RUNS_A_TRIAL = 4
# Up to this cost a run is cheap enough for every probe: about 45 nodes on small tensors.
CHEAP_RUN = 0.0045
# From this cost on, a batch of one saves more than a larger batch shows.
HEAVY_RUN = 0.2

# Shares of work, in the same seconds

# Graph inputs that lead the regions to their real values. At CHEAP_RUN it pays for all probes.
FOR_SAMPLES = 0.6
# Probes of the regions on their own, shared among their distinct forms.
FOR_REGIONS = 0.3
# Unmerged runs on inputs where no region objects, for small errors that later ops amplify.
FOR_UNMERGED = 0.01
# Sizes far above the usual ones that a constant merely hints at.
FOR_LARGE_SIZES = 1.0
# Sizes past a bound in what changed, on which the verdict hangs, and past one elsewhere in the graph.
FOR_BOUNDS, FOR_OTHER_BOUNDS = 8.0, 0.3
# Sizes that pass a runtime's tiles, shared among the symbols: so many runs at the usual size, within these bounds.
RUNS_FOR_TILES, FOR_TILES = 200, (1.0, 8.0)
# The search for graph inputs that show a suspect region's difference.
FOR_A_SUSPECT = 4.0
# Even the dearest graph gets ties, large and small values, and two other sizes.
FEWEST_SAMPLES, FEWEST_PROBES = 5, 2
# The graph inputs that lead to a region whose other probes it gets directly: this much work, but at least four
# kinds of value and four sizes, of which one passes a tile.
FOR_BRIEF, BRIEF_SAMPLES = 0.03, 8
# A region with no more probes than this spends none on NaN, which only earns a note unless special values count.
FEW_PROBES = 8
# The share of a budget that locating a fault may take beyond it.
GRACE = 0.2

# Inputs

# Generated floats stay below this, but for the probes that say otherwise. A range that passes it counts as open.
LARGEST_VALUE = 1e5
# Random values of an input that decides a shape or a trip count stay below this. Bounds are passed one by one.
LARGEST_COUNT = 4096
# A solved input takes the first of these magnitudes that will do.
SMALL_COUNTS = (8, 64, 512, LARGEST_COUNT)
# No generated input is larger, whatever bound a size is chasing.
MOST_ELEMENTS = 2**27
# What lies just past a float's end is rounded back to it, so a size must pass that end by this share.
PAST_AN_END = 1 / 16
# A larger constant hints at no size, unless a size is measured against it.
LARGEST_BOUND = 2**20
# A longer constant is data, and no list of thresholds.
SMALL_CONSTANT = 16
# Thresholds multiply at each op that they are pulled back through.
MOST_POINTS = 64
# A tensor with no more distinct values is a mask or a sign, and takes nothing between them.
FEW_VALUES = 4
# Small and coprime, so that swapped axes show.
UNEQUAL_SIZES = (2, 5, 3, 7, 4, 6)
# What models tend to accept where they refuse those.
COMMON_SIZES = (4, 8, 1, 12, 16, 6, 32, 24, 60, 64, 128, 224)
# Even the dearest graph passes a runtime's tiles of this size, which is that of a cube unit or a vector register.
LEAST_TILE = 16
# For an input of unknown rank, the commonest first.
RANKS = (2, 1, 3, 4)
# Comparisons of sizes that are solved for. Layers repeat the same few.
MOST_TURNS = 8
# So many probes tell most. A branch that was solved for gets them, and as many sizes, all over again.
TELLING_PROBES = 14
# Further draws for a region that rounds. With 8 results a draw, a wrong tie in 1 of 100 is then seen 9 times in 10.
DRAWS = 32
# Rounds that loops may take beyond what their operands' sizes and constant counts explain, and how few are left
# of those once the first graph has run on and on for many inputs.
SPARE_ROUNDS, FEWEST_SPARE_ROUNDS = 1000, 32
# Rounds of a body that are kept as its inputs: enough to reach a fault behind a counter.
KEPT_ROUNDS = 512

# Regions

# A tensor is cropped to about so many elements, and an image keeps a position between its two borders.
SMALL_TENSOR, LEAST_SIDE = 2**13, 3
# Elements by which values are matched: enough to tell layers apart, and few enough to compare all with all.
SKETCH = 64
# How far back to look for a link between two leaves of a region. A norm spelled out is this deep.
KINSHIP_DEPTH = 8
# How often a region that differs grows downstream, where an op may undo that, and upstream, for what its leaves obey.
WIDENINGS, DEEPENINGS = 8, 4

# Graphs without weights

# Weights of so many elements in all are made up whole. Beyond that, each large matrix is a product of two thin ones.
WHOLE_WEIGHTS = 2**22
# Those have the largest of these ranks at which they hold no more than so many elements, or else the least.
FACTOR_RANKS, FACTORED_WEIGHTS = (64, 32, 16, 8, 4, 2), 2**25
# No more elements are made up for one run, and no tensor in it is larger. Judging takes a dozen float64 copies of that.
MOST_WEIGHTS, LARGEST_TENSOR = 2**27, 2**25
# A weight up to this size is probed as an input is. One that no product reads, such as a mask, may be 32 times larger.
PROBED_MATRIX, PROBED_TABLE = 2**16, 2**21
# Probes keep a weight below this, and one that must be positive within this factor of its usual size.
WEIGHT_REACH = 4.0
# Outliers pass a changed op's thresholds up to this. The gains and biases of trained models reach several hundred.
LARGEST_WEIGHT = 1024.0
# The sizes of the weights before a region, against the usual, at which the whole graphs may show its difference: an
# epsilon counts only among small activations, and a limit among large ones.
WEIGHT_GAINS = (1.0, 2.0**-10, 2.0**5, 2.0**-5, 2.0**10)
# The most that a trial of the whole graphs may cost, in seconds of work.
FOR_THE_WHOLE = 30.0

# The solver

# Its steps for one question, about a second. They are counted, so that the answer does not depend on the machine.
SOLVER_STEPS = 2_000_000
# Its nonlinear arithmetic does not always count its steps, so it also stops after this many milliseconds.
SOLVER_MILLISECONDS = 5000
# Each formula costs about 0.1 ms to build, and a proof should not cost more than the trials do.
MOST_FORMULAS = 600
# Questions that bring one probe into a branch. Halving finds four elements that must change among sixteen with these.
QUESTIONS_A_REPAIR = 24
# An elementwise region is run on all its inputs at once, if they are no more than this.
MOST_COMBINATIONS = 2**16

# Witnesses

# A float32 has 24 bits, and the ends of a search may lie as many binary orders apart.
HALVINGS = 48
# Searches for one value, of which most fail only by a jump on the way.
BISECTIONS = 6
# Newton's method ends in one step on a linear map, and on others it has mostly converged or stalled by then.
NEWTON_STEPS = 8
# Pairs of inner values that are tried when a fault is located.
NARROWINGS = 12
# Smaller pairs that the reducer tries.
REDUCTIONS = 400

# Memory

# The first graph's values, kept from pass to pass, and what Python spends on each beside its elements.
CACHE_BYTES, BYTES_AN_ENTRY = 384 * 2**20, 600
# The last runs of each branch or loop that are kept, and the most bytes of one. Perturbed runs often repeat them.
KEPT_RUNS, BYTES_A_KEPT_RUN = 8, 2**18
# A tensor that depends on no input, and grows by more bytes than this, is computed when it is needed.
LARGEST_FOLD_GROWTH = 2**26
