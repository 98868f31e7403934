"""Hands out trials and trains them, on threads or on Ray."""
