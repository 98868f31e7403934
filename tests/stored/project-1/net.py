import tensorflow as tf


def build():
    layers = tf.keras.layers
    hidden = layers.AveragePooling2D(), layers.Flatten()
    return tf.keras.Sequential([tf.keras.Input((8, 8, 1)), *hidden, layers.Dense(10)])
