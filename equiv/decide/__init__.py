"""The order of a check, the means that decide a region, and the verdict."""
