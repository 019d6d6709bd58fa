"""Measuring a model on a log: within requests and over the whole catalog, beside popularity."""
