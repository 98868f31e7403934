"""The maths of a round, which every engine and every process for TFF runs, and a run's state."""
