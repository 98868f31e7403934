"""A finished run's model: what its folder records of it, and how it predicts new rows."""
