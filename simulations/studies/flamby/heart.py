"""The rows, inputs, split and model of FLamby's Fed-Heart-Disease."""

import numpy as np
import pandas as pd
import tensorflow as tf
from sklearn.model_selection import train_test_split

INPUTS = 13
ByHospital = dict[str, tuple[np.ndarray, np.ndarray]]


def load(path: str) -> tuple[ByHospital, ByHospital]:
    """Returns the training and the test examples, standardized within each hospital."""
    table = pd.read_csv(path).drop(columns=["slope", "ca", "thal"]).dropna()
    table = pd.get_dummies(table, columns=["cp", "restecg"], drop_first=True, dtype=float)
    table["sick"] = table.pop("num") > 0
    train, test = {}, {}
    for hospital, rows in table.groupby("hospital"):
        # Switzerland has too few healthy patients to stratify by.
        classes = rows["sick"] if rows["sick"].value_counts().min() > 2 else None
        parts = train_test_split(rows, train_size=0.66, random_state=43, stratify=classes)
        inputs = [part.drop(columns=["hospital", "sick"]) for part in parts]
        mean, deviation = inputs[0].mean(), inputs[0].std() + 1e-9
        for examples, part, x in zip((train, test), parts, inputs, strict=True):
            examples[hospital] = ((x - mean) / deviation).to_numpy(), part["sick"].to_numpy()
    return train, test


def make_model() -> tf.keras.Model:
    """Returns a logistic regression with the initial weights that PyTorch would draw."""
    bound = INPUTS**-0.5
    unit = tf.keras.layers.Dense(
        1,
        "sigmoid",
        kernel_initializer=tf.keras.initializers.RandomUniform(-bound, bound),
        bias_initializer=tf.keras.initializers.RandomUniform(-bound, bound),
    )
    return tf.keras.Sequential([tf.keras.Input((INPUTS,)), unit])
