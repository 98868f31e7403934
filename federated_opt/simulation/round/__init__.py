"""The simulator's part in a round: who trains on what, and what is carried to the next."""
