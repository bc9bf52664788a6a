"""Random graphs, and campaigns against a pass."""

from npulab.fuzz.campaign import run_campaign
from npulab.fuzz.findings import Campaign, Finding
from npulab.fuzz.generator import random_graph

__all__ = ["Campaign", "Finding", "random_graph", "run_campaign"]
