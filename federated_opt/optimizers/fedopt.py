"""FedAdagrad, FedAdam and FedYogi: Algorithm 2 of Reddi et al., Adaptive Federated Optimization."""

import tensorflow as tf

from federated_opt.toolkit import BELOW_ONE, Namespace, Rule, Value, hparam, moments, register


class _FedOpt(Rule):
    """What the three share. They differ only in how the second moment moves."""

    roles = ("server",)
    source = "Reddi et al., Adaptive Federated Optimization, Algorithm 2"
    elementwise = True

    learning_rate: Value = hparam(1e-2, client=(3e-4, 1e-1), server=(1e-3, 3e-1))
    beta_1: Value = hparam(0.9, BELOW_ONE)

    def slots(self) -> tuple[str, ...]:
        return moments.moment_slots()

    def start(self, weight: tf.Tensor) -> dict[str, tf.Tensor]:
        # Each subclass declares `tau` itself, since its place among the arguments differs.
        return {"preconditioner": tf.fill(weight.shape, tf.square(vars(self)["tau"]))}

    def _step(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, denominator: tf.Tensor
    ) -> tf.Tensor:
        slots.accumulator = moments.decayed(slots.accumulator, gradient, self.beta_1)
        return weight - self.learning_rate * moments.divide(slots.accumulator, denominator)


def _tau() -> Value:
    return hparam(1e-3, server=(1e-6, 1e-1))


class FedAdam(_FedOpt):
    """The server optimizer FedAdam, as published: no bias correction.

        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g**2                  (from tau**2)
        w = w - learning_rate * m / (sqrt(v) + tau)

    A larger `tau` makes it more like momentum SGD. `amsgrad` uses the running maximum of `v`,
    which gives FedAMS in its AMSGrad form.

    Args:
        learning_rate: Scales each step.
        beta_1: The share of `m` that each step keeps.
        beta_2: The share of `v` that each step keeps.
        tau: The adaptivity: it is added to the denominator, and `v` starts at its square.
        amsgrad: Whether to divide by the largest second moment so far.

    References:
        Reddi et al., Adaptive Federated Optimization, https://arxiv.org/abs/2003.00295

    Example:
        >>> server = fo.build_fed_adam(0.01, tau=1e-3)
    """

    name = "fed_adam"
    differences = "Every library's Adam corrects the bias and starts `v` at 0."

    beta_2: Value = hparam(0.99, BELOW_ONE)
    tau: Value = _tau()
    amsgrad: bool = False

    def slots(self) -> tuple[str, ...]:
        return moments.moment_slots(self.amsgrad)

    def update(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        slots.preconditioner = moments.decayed(
            slots.preconditioner, tf.square(gradient), self.beta_2
        )
        second_moment = moments.second_moment(slots, self.amsgrad)
        return self._step(weight, gradient, slots, tf.sqrt(second_moment) + self.tau)


class FedYogi(_FedOpt):
    """The server optimizer FedYogi, as published. Otherwise as `build_fed_adam`.

        v = v + (1 - beta_2) * sign(g**2 - v) * g**2          (from tau**2)

    Args:
        learning_rate: Scales each step.
        beta_1: The share of `m` that each step keeps.
        beta_2: The nearer to 1, the slower `v` changes.
        tau: The adaptivity: it is added to the denominator, and `v` starts at its square.

    References:
        Reddi et al., Adaptive Federated Optimization, https://arxiv.org/abs/2003.00295

    Example:
        >>> server = fo.build_fed_yogi(0.01, tau=1e-3)
    """

    name = "fed_yogi"
    differences = "The Yogi of TFF and Optax corrects the bias."

    beta_2: Value = hparam(0.99, BELOW_ONE)
    tau: Value = _tau()

    def update(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        slots.preconditioner = moments.yogi_moment(slots.preconditioner, gradient, self.beta_2)
        return self._step(weight, gradient, slots, tf.sqrt(slots.preconditioner) + self.tau)


class FedAdagrad(_FedOpt):
    """The server optimizer FedAdagrad, as published. Otherwise as `build_fed_adam`.

        v = v + g**2                                          (from tau**2)

    Momentum is off by default.

    Args:
        learning_rate: Scales each step.
        beta_1: The share of `m` that each step keeps.
        tau: The adaptivity: it is added to the denominator, and `v` starts at its square.

    References:
        Reddi et al., Adaptive Federated Optimization, https://arxiv.org/abs/2003.00295

    Example:
        >>> server = fo.build_fed_adagrad(0.03, tau=1e-3)
    """

    name = "fed_adagrad"
    differences = "Every library's Adagrad lacks `beta_1`; TFF's adds `epsilon` inside the root."

    beta_1: Value = hparam(0.0, BELOW_ONE)
    tau: Value = _tau()

    def update(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Namespace, c: Namespace
    ) -> tf.Tensor:
        slots.preconditioner += tf.square(gradient)
        return self._step(weight, gradient, slots, tf.sqrt(slots.preconditioner) + self.tau)


build_fed_adam = register(FedAdam)
build_fed_yogi = register(FedYogi)
build_fed_adagrad = register(FedAdagrad)
