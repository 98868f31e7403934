"""What is learned: a model with its loss and metrics. A task knows nothing of rounds."""
