"""What rates that set themselves are called, in settings and in results. Loads no TensorFlow."""

AUTO = "auto"  # The name of a server optimizer, and a value for the clients' `learning_rate`.
RATE_COLUMNS = {"client": "client_learning_rate", "server": "server_learning_rate"}


def is_auto(value: object) -> bool:
    """Returns whether a value is that word, in any letter case."""
    return isinstance(value, str) and value.strip().lower() == AUTO
