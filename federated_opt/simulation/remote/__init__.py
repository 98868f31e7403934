"""Runs and sweeps on the workers of a Ray cluster."""
