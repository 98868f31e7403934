"""What may be claimed of a run: its status, the weights that it keeps, and its epsilon."""
