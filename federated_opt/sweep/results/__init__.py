"""The outcomes of trials, and how they rank. Loads no TensorFlow."""
