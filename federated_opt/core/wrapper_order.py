"""The order in which the wrappers of a config apply. Loads no TensorFlow."""

# The key of a config that lists its wrappers, from the innermost on.
KEY = "wrappers"
# Next to each other, these apply in this order, whichever order the user wraps in.
FIXED = ("freeze", "proximal", "lookahead", "average_weights")
# The order in a config that lacks `KEY`.
USUAL = ("partition", "scale_rate", "cautious", *FIXED, "accumulate")
