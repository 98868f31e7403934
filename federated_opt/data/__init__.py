"""Loads examples from a source, and splits them into clients and held-out sets."""
