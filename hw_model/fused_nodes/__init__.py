"""What belongs to one kernel whichever compiler makes it, and what such a kernel is called."""
