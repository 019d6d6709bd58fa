"""Serving several versions at once: splits, shadows, and how they compare."""
