"""Choosing the features and widths that are worth their cost: gates, candidates, timing, and the choice."""
