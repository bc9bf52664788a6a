"""Makes inputs that the first graph accepts, aimed at where the two graphs may part."""
