"""The parts of an estimate's report: its kernels, their groups, and how a terminal shows them."""
