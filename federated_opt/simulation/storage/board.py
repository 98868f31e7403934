"""Writes the figures of rounds for TensorBoard."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf


class Board:
    """The events of one training, which replace any earlier ones of ours in the folder."""

    def __init__(self, folder: Path) -> None:
        for stale in folder.glob("events.out.tfevents.*.fedopt"):
            stale.unlink()  # They may hold rounds that were lost, and are now trained again.
        self._writer = tf.summary.create_file_writer(
            str(folder), flush_millis=2000, filename_suffix=".fedopt"
        )

    def write(self, row: Mapping[str, Any]) -> None:
        """Adds the numbers of one round."""
        # `tf.summary.scalar` needs the TensorBoard package, which TensorFlow no longer brings.
        values = [{"tag": k, "simple_value": v} for k, v in row.items() if k != "round"]
        with self._writer.as_default():
            tf.summary.experimental.write_raw_pb(
                tf.compat.v1.Summary(value=values).SerializeToString(), row["round"]
            )

    def close(self) -> None:
        """Writes what is left."""
        self._writer.close()
