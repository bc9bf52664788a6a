"""Every number that tunes the comparison of layers, with its reason."""

# The noise of a device

# A perturbed run moves an operand by up to this many times what rounding can. The margin must lie here, before the op:
# a Relu or a comparison that no run moved across its edge would have no band at all.
NUDGE = 4.0
# The band is this many times the largest move: with the nudge, about 15 standard deviations of a right device's noise.
SAFETY = 1.25
# Most tensors need two or three runs. The rest are for the one element in 10^9 that the first ones hardly moved.
FEWEST_RUNS, MOST_RUNS = 2, 32
# No further run will help once, after so many, a quarter of the elements are off by so many of their bands.
RUNS_FOR_A_PLAIN_FAULT, PLAIN_FAULT = 6, 10.0
# Libraries compute Exp, Erf and their kin to a few units in the last place, like a sum of so many terms.
TERMS_OF_A_FUNCTION = 16
# A tensor whose numbers all have at most so many significant bits, as 0.5 and 6 do, was not rounded.
SHORT_BITS = 4
# So many distinct fractions do not all fit a narrower dtype by chance.
TELLING_FRACTIONS = 16
# Softmax makes an exact 0 of anything below this, so one such mask is as good as another.
MASKED = -1e3

# Huawei's accuracy analyzer calls a tensor normal above this cosine, and below this relative Euclidean distance.
USUAL_COSINE, USUAL_DISTANCE = 0.99, 0.05
