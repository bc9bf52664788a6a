"""How an op is given to XLA, and how compiled programs are shared and kept."""
