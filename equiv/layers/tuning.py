"""Every number that tunes the comparison of layers, with its reason."""

# The noise of a device

# A perturbed run moves an operand by up to this many times what rounding can. The margin must lie here, before the op:
# a Relu or a comparison that no run moved across its edge would have no band at all.
NUDGE = 4.0
# The band is this many times the largest move: with the nudge, about 15 standard deviations of a right device's noise.
SAFETY = 1.25
# Most tensors need two or three runs. The rest are for the one element in 10^9 that the first ones hardly moved.
FEWEST_RUNS, MOST_RUNS = 2, 32
# No further run will help once, after so many, this share of the elements is off by so many of their bands.
RUNS_FOR_A_PLAIN_FAULT, PLAIN_SHARE, PLAIN_FAULT = 6, 0.25, 10.0
# An algorithm that works on tiles, such as Winograd's, gives every element this share of the lower quartile's noise.
SPREAD = 0.5
# So many elements are enough for a statistic. It is prime, so that the stride does not follow an axis.
SOME = 1021
# A few 16-bit ops in a row have a band of up to so many rounding units of the largest element. A wider one drowns it.
DROWNING_UNITS = 128
# An error of so many rounding units is gross, whatever its band: 3% in bfloat16, which can change a class.
GROSS_UNITS = 8
# Libraries compute Exp, Erf and their kin to a few units in the last place, like a sum of so many terms.
TERMS_OF_A_FUNCTION = 16
# A tensor whose numbers all have at most so many significant bits, as 0.5 and 6 do, was not rounded.
SHORT_BITS = 4
# A device pads an axis to a multiple of this, or of a larger power of two.
LEAST_ALIGNMENT = 4
# So many distinct fractions do not all fit a narrower dtype by chance.
TELLING_FRACTIONS = 16

# Matching the values of two graphs

# So many elements of each value find the few that are worth comparing whole.
SKETCH, FINALISTS = 1024, 3
# In choosing a match, a wrong length counts this much beside a wrong direction. A wrong scale must weigh less than a
# missing bias does, or the fault would move to the next node.
SCALE_WEIGHT = 0.15
# Gaps below this are float32's noise, and count as equal.
LEAST_GAP = 1e-6
# Values that the same op makes of the same operands match, unless another value is this much closer.
COUNTERPART_FAVOUR = 0.9
# Other values must correlate so well, and at another depth so well, and that must be so unlikely by chance.
WEAK_CORRELATION, STRONG_CORRELATION, CHANCE = 0.7, 0.99, 1e-6
# Tensors too small to correlate match within this gap.
SMALL_GAP = 2e-3
# A gap of more than so many rounding units is not the layer's own rounding, so it may undo an earlier one.
ROUNDINGS = 16
# A rewrite that moves a factor or a bias undoes it within so many products.
HORIZON = 3
# Of the earlier gaps that are at least this share of the new one, the latest few and the largest few are tried.
SUSPECT_SHARE, MOST_SUSPECTS = 0.2, 4
# Eight bits seldom cost a layer this much.
LARGE_GAP = 0.15
# An earlier match was false if, without it, the new gap shrinks to this share.
UNDONE = 0.7
# A layer that adds so many times the outputs' error does no harm on these inputs.
ABSORBED = 1000
# An error that grows so many times in one layer has leapt there.
LEAP = 10
# Loops are unrolled up to so many nodes; a longer one is one layer.
MOST_UNROLLED = 4000
# The reference's values beyond so many bytes wait in a temporary file.
BYTES_IN_MEMORY = 2**30

# Both

# Softmax makes an exact 0 of anything below this, so one such mask is as good as another.
MASKED = -1e3

# Huawei's accuracy analyzer calls a tensor normal above this cosine, and below this relative Euclidean distance.
USUAL_COSINE, USUAL_DISTANCE = 0.99, 0.05
