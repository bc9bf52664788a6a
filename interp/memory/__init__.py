"""Memory mode: values live at their planned offsets in one poisoned byte array."""

from npulab.interp.memory.machine import MemoryFault, check_plan

__all__ = ["MemoryFault", "check_plan"]
