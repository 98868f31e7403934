"""Experiment files, their settings and the code that they name. Loads no TensorFlow."""
