"""What it costs to generate text with a language model: the price of the graph that `from_config` builds."""

from npulab.deploy.llm.estimator import estimate_llm
from npulab.deploy.llm.report import LlmEstimate
from npulab.deploy.llm.sweeps import Sweep, sweep_llm

__all__ = ["LlmEstimate", "Sweep", "estimate_llm", "sweep_llm"]
