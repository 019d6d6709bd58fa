"""Measuring how fast a real server is."""
