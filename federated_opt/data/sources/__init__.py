"""Where examples come from, and the store that loads and splits each source once."""
