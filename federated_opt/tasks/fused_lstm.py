"""Keras's LSTM layer as one operation. On a CPU, Keras's loop spends its time on dispatch."""

from typing import Any

import tensorflow as tf


class FusedLSTM(tf.keras.layers.Layer):
    """Has the weights and the outputs of `tf.keras.layers.LSTM(units, return_sequences=...)`."""

    def __init__(self, units: int, return_sequences: bool) -> None:
        super().__init__()
        self.cell = tf.keras.layers.LSTMCell(units)
        self.return_sequences = return_sequences

    def build(self, input_shape: Any) -> None:
        self.cell.build((None, input_shape[-1]))

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        cell = self.cell
        state = tf.zeros((tf.shape(inputs)[0], cell.units))
        no_peephole = tf.zeros(cell.units)
        # BlockLSTMV2 has Keras's order of gates, but TensorFlow gives it this version's gradient.
        outputs = tf.raw_ops.BlockLSTM(
            seq_len_max=tf.shape(inputs, tf.int64)[1],
            x=tf.transpose(inputs, (1, 0, 2)),
            cs_prev=state,
            h_prev=state,
            w=_reorder_gates(tf.concat([cell.kernel, cell.recurrent_kernel], 0)),
            wci=no_peephole,
            wcf=no_peephole,
            wco=no_peephole,
            b=_reorder_gates(cell.bias),
            forget_bias=0.0,
            cell_clip=-1.0,
        ).h
        return tf.transpose(outputs, (1, 0, 2)) if self.return_sequences else outputs[-1]


def _reorder_gates(weight: tf.Tensor) -> tf.Tensor:
    input_gate, forget_gate, candidate, output_gate = tf.split(weight, 4, -1)
    return tf.concat([input_gate, candidate, forget_gate, output_gate], -1)
