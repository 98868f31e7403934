"""The files of a run, written atomically and under a lock."""
