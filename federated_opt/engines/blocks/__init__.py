"""Trains clients side by side, in vectorized blocks."""
