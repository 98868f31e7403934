"""Federated algorithms as processes for TFF's own models."""
