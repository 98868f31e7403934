"""The figures of a run: its loss and metrics on held-out rows, and the trivial predictor's."""
