"""A round as TensorFlow functions, for any task and wherever its clients run."""
