"""Shows sweeps and runs in the terminal and as a page. Loads no TensorFlow."""
