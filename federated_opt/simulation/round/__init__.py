"""A round, defined once as TensorFlow functions. The engines only decide where they run."""
