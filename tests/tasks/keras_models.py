"""Many kinds of model, each with data, for comparing with Keras's own `fit` and `evaluate`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

keras, layers, losses = tf.keras, tf.keras.layers, tf.keras.losses
IS_KERAS_2 = not hasattr(keras, "ops")
ROWS, TRAIN = 64, 40

rng = np.random.default_rng(0)
X = rng.normal(size=(ROWS, 4)).astype("f")
CLASS = rng.integers(0, 3, ROWS)
FLAG = (X[:, 0] + rng.normal(size=ROWS) > 0).astype(int)
VALUE = (X[:, 1] + 5 * (rng.random(ROWS) < 0.2)).astype("f")
TAGS = (X[:, :3] > 0).astype(int)
WEIGHT = rng.uniform(0.2, 2, ROWS).astype("f")
SERIES = rng.normal(size=(ROWS, 5, 2)).astype("f")
IMAGES = rng.random((ROWS, 4, 4, 1)).astype("f")
IS_REAL = np.arange(6) < rng.integers(1, 7, (ROWS, 1))
TOKENS, TOKEN_TAGS = (rng.integers(1, 5, (ROWS, 6)) * IS_REAL for _ in range(2))
WORDS = np.array([" ".join(rng.choice(["red", "gr\u00fcn", "blue"], 3)) for _ in range(ROWS)])
CASES = {}


@dataclasses.dataclass
class Case:
    """`reference` compiles a model that has no loss, and `for_keras` is its data, if other."""

    build: Callable[[], Any]
    data: tuple
    settings: dict = dataclasses.field(default_factory=dict)
    reference: Callable[[], dict] | None = None
    for_keras: tuple | None = None
    class_weight: dict | None = None
    policy: str = "float32"
    tolerance: float = 2e-5

    def model(self):
        keras.utils.set_random_seed(0)
        return self.build()


def case(*data, **options):
    return lambda build: CASES.update({build.__name__: Case(build, data, **options)})


def stack(shape, *parts, dtype=None, **compiled):
    model = keras.Sequential([keras.Input(shape, dtype=dtype), *parts])
    if compiled:
        model.compile("sgd", **compiled)
    return model


def sparse(from_logits=True):
    return {"loss": losses.SparseCategoricalCrossentropy(from_logits), "metrics": ["accuracy"]}


def binary(from_logits=False):
    accuracy = keras.metrics.BinaryAccuracy("accuracy", threshold=0.0 if from_logits else 0.5)
    return {"loss": losses.BinaryCrossentropy(from_logits), "metrics": [accuracy]}


def squared():
    rmse = keras.metrics.RootMeanSquaredError("rmse")
    return {"loss": "mse", "metrics": [rmse, keras.metrics.MeanAbsoluteError("mae")]}


class Penalty(layers.Layer):
    def call(self, inputs):
        self.add_loss(0.1 * tf.reduce_mean(inputs**2))
        return inputs


class Annealed(layers.Layer):
    """Counts its training passes in a whole number, and grows with them."""

    def build(self, shape):
        self.steps = self.add_weight(
            name="steps", shape=(), dtype="int32", initializer="zeros", trainable=False
        )

    def call(self, inputs, training=False):
        if training:
            self.steps.assign_add(1)
        return inputs * tf.cast(self.steps, inputs.dtype) / 3


# Models without a loss of their own.


@case(X, CLASS, reference=sparse)
def regularizers_and_statistics():
    hidden = layers.Dense(5, "relu", kernel_regularizer="l2", activity_regularizer="l1")
    frozen = layers.Dense(4, trainable=False)
    parts = layers.BatchNormalization(momentum=0.5), Penalty(), Annealed(), frozen
    return stack(
        (4,), hidden, *parts, layers.Dense(3, bias_regularizer=keras.regularizers.L1L2(0.1, 0.1))
    )


@case(X, FLAG + 1, reference=binary, for_keras=(X, FLAG))
def sigmoid_behind_a_cast_with_labels_1_and_2():
    last = layers.Dense(1, tf.nn.sigmoid), layers.Flatten(), layers.Activation("linear")
    return stack((4,), *last)


@case(100 * X, FLAG, reference=binary, settings={"client.learning_rate": 1e-3})
def saturated_sigmoid():
    return stack((4,), layers.Dense(1, "sigmoid"))


@case(X, CLASS, reference=lambda: sparse(False))
def mean_of_two_softmaxes():
    inputs = keras.Input((4,))
    members = [layers.Dense(3, "softmax")(inputs) for _ in range(2)]
    return keras.Model([inputs], [layers.Average()(members)])


@case(X, FLAG, reference=binary, settings={"model.outputs": "probabilities"})
def declared_probabilities():
    return stack((4,), layers.Dense(1, "tanh"), layers.Rescaling(0.4, 0.5))


@case(
    X,
    CLASS,
    WEIGHT,
    reference=sparse,
    settings={"model.class_weight": {"0": 3, "2": 0.5}},
    class_weight={0: 3.0, 1: 1.0, 2: 0.5},
)
def sample_and_class_weights():
    return stack((4,), layers.Dense(3))


@case(X, TAGS, reference=lambda: binary(True))
def multi_label():
    return stack((4,), layers.Dense(3))


@case(TOKENS, TOKEN_TAGS, reference=sparse)
def masked_tags():
    return stack((6,), layers.Embedding(5, 3, mask_zero=True), layers.Dense(5), dtype="int32")


@case(TOKENS, TOKEN_TAGS, reference=sparse)
def recurrent_tagger():
    # Keras 3.16 drops the mask at a recurrent layer, and a run has to follow it there too.
    recurrent = layers.SimpleRNN(3, return_sequences=True)
    return stack(
        (6,), layers.Embedding(5, 3, mask_zero=True), recurrent, layers.Dense(5), dtype="int32"
    )


@case(
    [row[real] for row, real in zip(TOKENS, IS_REAL, strict=True)],
    [row[real] for row, real in zip(TOKEN_TAGS, IS_REAL, strict=True)],
    for_keras=(TOKENS, TOKEN_TAGS),
)
def variable_lengths():
    parts = layers.Embedding(5, 3, mask_zero=True), layers.Dense(5, "softmax")
    return stack((None,), *parts, dtype="int32", **sparse(False))


@case(
    SERIES * IS_REAL[:, :5, None],
    SERIES[:, ::-1],
    reference=lambda: {"loss": "mse", "metrics": ["mae"]},
)
def masked_sequence_to_sequence():
    return stack((5, 2), layers.Masking(), layers.Dense(2))


@case(IMAGES, IMAGES, reference=squared)
def image_to_image():
    return stack((4, 4, 1), layers.Conv2D(1, 3, padding="same", activation="sigmoid"))


@case(IMAGES, (3 * IMAGES).astype(int), reference=sparse)
def segmentation():
    return stack((4, 4, 1), layers.Conv2D(3, 1))


@case(X, VALUE, reference=squared)
def constraints_and_set_weights():
    halfway = keras.constraints.MinMaxNorm(0, 0.1, rate=0.5)
    hidden = layers.Dense(3, kernel_constraint="non_neg")
    model = stack((4,), hidden, layers.Dense(1, kernel_constraint=halfway))
    model.set_weights([weight + 0.1 for weight in model.get_weights()])
    return model


@case(
    {"text": WORDS, "size": 10 * X},
    CLASS,
    reference=sparse,
    for_keras=({"text": tf.constant(WORDS), "size": 10 * X}, CLASS),
)
def adapted_layers_on_named_inputs():
    words, scale = layers.TextVectorization(output_mode="count"), layers.Normalization()
    words.adapt(WORDS)
    scale.adapt(10 * X)
    inputs = {
        "text": keras.Input((), dtype="string", name="text"),
        "size": keras.Input((4,), name="size"),
    }
    counts = layers.Dense(2)(words(inputs["text"]))
    return keras.Model(
        inputs, layers.Dense(3)(layers.Concatenate()([counts, scale(inputs["size"])]))
    )


@case(
    X,
    FLAG,
    reference=sparse,
    policy="mixed_float16",
    tolerance=2e-3,
    settings={"client.learning_rate": 1e6},
)
def tiny_float16_gradients():
    # Without loss scaling, the first layer's gradient rounds to zero.
    tiny = keras.initializers.RandomNormal(stddev=1e-7)
    last = layers.Dense(2, kernel_initializer=tiny, dtype="float32", trainable=False)
    return stack((4,), layers.Dense(3), last)


@case(X, CLASS, reference=sparse, policy="float64")
def float64():
    return stack((4,), layers.Dense(3))


# Models with their own loss.


@case(X, VALUE, WEIGHT)
def huber_with_weighted_metrics():
    return stack(
        (4,), layers.Dense(1), loss=losses.Huber(0.5), metrics=["mape"], weighted_metrics=["mse"]
    )


@case(X, VALUE, settings={"model.loss": "log_cosh"}, reference=lambda: {"loss": "log_cosh"})
def loss_from_the_experiment():
    return stack((4,), layers.Dense(1), loss="mse")


@case(X, np.round(40 * np.abs(VALUE)).astype(int), settings={"client.learning_rate": 1e-3})
def counts_with_a_poisson_loss():
    return stack((4,), layers.Dense(1, "exponential"), loss="poisson")


@case(X, np.eye(3)[CLASS])
def smoothed_one_hot_labels():
    loss = losses.CategoricalCrossentropy(label_smoothing=0.2)
    metrics = [keras.metrics.AUC(name="auc"), keras.metrics.TopKCategoricalAccuracy(2, "top_2")]
    return stack((4,), layers.Dense(3, "softmax"), loss=loss, metrics=metrics)


@case(X, 2 * FLAG - 1, settings={"client.learning_rate": 0.01})
def summed_hinge():
    return stack((4,), layers.Dense(1), loss=losses.Hinge(reduction="sum"))


@case([X, SERIES], {"kind": CLASS, "size": VALUE}, {"kind": WEIGHT, "size": WEIGHT[::-1]})
def two_inputs_and_two_outputs():
    inputs = keras.Input((4,)), keras.Input((5, 2))
    joined = layers.Concatenate()([inputs[0], layers.Flatten()(inputs[1])])
    outputs = {
        "kind": layers.Dense(3, name="kind")(joined),
        "size": layers.Dense(1, name="size")(joined),
    }
    model = keras.Model(inputs, outputs)
    model.compile(
        "sgd",
        {"kind": sparse()["loss"], "size": "mae"},
        loss_weights={"kind": 0.3, "size": 2.0},
        metrics={"kind": ["accuracy"]},
    )
    return model


@case(X, VALUE)
def own_compute_loss():
    class Pinball(keras.Model):
        def __init__(self):
            super().__init__()
            self.out = layers.Dense(1)

        def call(self, inputs):
            # Keras 2 converts this `if`.
            if IS_KERAS_2 and tf.reduce_sum(inputs) > 1e6:
                inputs = -inputs
            return self.out(inputs)

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            error = y - y_pred[:, 0] + 0.1 * x[:, 0]
            return tf.reduce_mean(tf.maximum(0.9 * error, -0.1 * error))

    model = Pinball()
    model(X)
    model.compile("sgd")
    return model


@case(TOKENS, np.where(IS_REAL, TOKEN_TAGS - 1, -100))
def ignored_class():
    loss = losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-100)
    return stack((6,), layers.Embedding(5, 4), dtype="int32", loss=loss)


@case(2**40 + CLASS[:, None], np.where(TAGS[:, :2] > 0, X[:, :2], np.nan))
def large_identifiers_and_missing_targets():
    def known_only(y_true, y_pred):
        is_known = tf.math.is_finite(y_true)
        return tf.reduce_mean((tf.where(is_known, y_true, y_pred) - y_pred) ** 2, -1)

    lookup = layers.IntegerLookup(vocabulary=2**40 + np.arange(3))
    parts = lookup, layers.Embedding(4, 2), layers.Flatten()
    return stack((1,), *parts, dtype="int64", loss=known_only)


@case(X, X)
def add_loss_alone():
    model = stack((4,), layers.Dense(4), Penalty())
    model.compile("sgd")
    return model
