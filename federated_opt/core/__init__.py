"""Declarations, registries, and the class that turns a rule into an optimizer."""
