"""Where the clients of a round run. No engine knows a particular algorithm."""
