"""TFF's Mime Lite gives the optimizer all-zero weights. Whoever that would mislead refuses."""

import pytest
import tensorflow as tf

import federated_opt as fo
from federated_opt.core import zero_weights
from tests.optimizers.table import BUILDERS
from tests.optimizers.tff_contract_test import INPUT_SPEC, START, functional_model, variable_model

pytestmark = pytest.mark.tff

MISLED = {"auto", "dog", "lars", "madgrad", "prodigy", "schedule_free_adamw", "sgdp"}
MISLED |= {"wrapped", "accumulated_cautious", "partitioned"}
FIT = [name for name in BUILDERS if name not in MISLED]


class Remembers(fo.Rule):
    """Keeps whatever `kept` returns."""

    name = "remembers"
    learning_rate: float = fo.hparam(0.1)

    def slots(self):
        return ("memory",)

    def coefficients(self, time):
        return {"step": time.step}

    def update(self, weight, gradient, slots, c):
        slots.memory = self.kept(weight, gradient, c.step)
        return weight - self.learning_rate * gradient


def remembering(kept):
    class Own(Remembers):
        def kept(self, weight, gradient, step):
            return kept(weight, gradient, step)

    return fo.RuleOptimizer(Own())


def noise(like):
    return tf.random.stateless_normal(like.shape, fo.random_seed(), dtype=like.dtype)


def adam():
    return fo.build_adam(0.1)


REFUSED = {
    "tiny_decay": lambda: fo.build_sgdm(0.1, 0.9, weight_decay=1e-8),
    "late_decay": lambda: fo.build_sgdm(0.1, 0.9, weight_decay=lambda n: 0.1 if n > 5000 else 0.0),
    "proximal": lambda: fo.proximal(adam(), 0.1),
    "lookahead": lambda: fo.lookahead(adam()),
    "average_weights": lambda: fo.average_weights(adam()),
    "other_side": lambda: fo.partition("matrices", adam(), fo.accumulate(adam(), steps=2)),
    "own_snapshot": lambda: remembering(lambda w, g, step: tf.where(tf.equal(step % 7, 0), w, g)),
    "own_noisy": lambda: remembering(lambda w, g, step: w + noise(w)),
    "own_float32": lambda: remembering(lambda w, g, step: w * tf.constant(0.5)),
}
ACCEPTED = {
    "decay_without_momentum": lambda: fo.build_sgdm(0.1, weight_decay=0.1),
    "sgdp_nesterov": lambda: fo.build_sgdp(0.1, momentum=0.9, nesterov=True),
    "table_of_rates": lambda: fo.build_adam(lambda n: tf.gather([0.1] * 5, tf.cast(n, tf.int32))),
    "one_step": lambda: fo.accumulate(fo.cautious(adam()), steps=1),
    "own_noisy": lambda: remembering(lambda w, g, step: g + noise(g)),
    "own_difference": lambda: remembering(lambda w, g, step: (w - g) - w),
}


def refused():
    return pytest.raises(fo.InputError, match=r"fo.learning.build_process.*fo.algorithms.MimeLite")


def build(tff, optimizer):
    return tff.learning.algorithms.build_weighted_mime_lite(functional_model(tff), optimizer)


def check(optimizer):
    zero_weights.check(optimizer._members, optimizer.initialize, optimizer.next, START)


@pytest.mark.parametrize(
    "make",
    [*(BUILDERS[name] for name in sorted(MISLED)), *REFUSED.values()],
    ids=[*sorted(MISLED), *REFUSED],
)
def test_optimizer_that_zeros_would_mislead_is_refused(make):
    with refused():
        check(make())


@pytest.mark.parametrize(
    "make", [*(BUILDERS[name] for name in FIT), *ACCEPTED.values()], ids=[*FIT, *ACCEPTED]
)
def test_any_other_is_accepted(make):
    assert check(make()) is None


def test_every_form_refuses_and_names_the_slot(tff):
    algorithms, model_fn = tff.learning.algorithms, variable_model(tff)
    with pytest.raises(fo.InputError, match="`accumulator` of lars"):
        algorithms.build_unweighted_mime_lite(model_fn, fo.build_lars(0.1))
    with refused():
        algorithms.build_mime_lite_with_optimizer_schedule(
            model_fn, lambda _: 0.1, fo.build_lars(0)
        )
    with refused():
        build(
            tff, tff.learning.optimizers.schedule_learning_rate(fo.build_lars(0.1), lambda _: 0.1)
        )


def test_rule_that_uses_only_large_weights_is_refused(tff):
    def model_fn():
        layers = [tf.keras.Input((3,)), tf.keras.layers.Dense(100), tf.keras.layers.Dense(2)]
        loss = tf.keras.losses.MeanSquaredError()
        return tff.learning.models.from_keras_model(tf.keras.Sequential(layers), loss, INPUT_SPEC)

    own = remembering(lambda w, g, step: w if w.shape[0] > 50 else g)
    with refused():
        tff.learning.algorithms.build_weighted_mime_lite(model_fn, own)
