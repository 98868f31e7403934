"""What algorithms and aggregators share, and what their methods are told about a round."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeAlias

import tensorflow as tf

from federated_opt.core import config, curves, overrides
from federated_opt.core.declarations import Declared
from federated_opt.core.errors import InputError
from federated_opt.core.names import Registry

# A tensor for each trainable weight of the model, in the model's order.
Weights: TypeAlias = tuple[tf.Tensor, ...]
# Tensors in tuples, lists and dictionaries, of any depth.
Nest: TypeAlias = Any


@dataclasses.dataclass
class _View:
    """Refuses assignments that would have no effect, such as to a misspelt attribute."""

    _assignable: ClassVar[tuple[str, ...]] = ()

    _log: Callable[[str, Any], None]

    def log(self, name: str, value: Any) -> None:
        """Gives a number a column in the run's metrics. It is not sent, and trains nothing.

        The column has the plain mean over the clients that reported. A value that is logged in the
        local steps is first averaged over each client's steps.
        """
        self._log(name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        is_being_built = name in self.__dataclass_fields__ and name not in vars(self)
        if not is_being_built and name not in self._assignable:
            owner = type(self).__name__.lower()
            allowed = " and ".join(f"`{owner}.{name}`" for name in self._assignable)
            raise AttributeError(f"`{owner}.{name}` cannot be assigned; only {allowed} can.")
        vars(self)[name] = value


@dataclasses.dataclass
class Client(_View):
    """One client in one round. Floats and counts are float32, or float64 if the model is.

    Attributes:
        weights: The server's weights, as the client received them.
        shared: The state that the server keeps, as the client received it.
        memory: The state that this client keeps between its rounds. Assign to it to change it.
        scratch: Tensors that last for this round only. It starts as an empty dictionary, to fill
            or replace in `Algorithm.begin`.
        survey: The cohort's mean of what `Algorithm.survey` returned.
        round: The number of this round, from 1.
        examples: The number of the client's training examples.
        steps: The number of local steps that it takes in this round.
        weight: Its weight in every mean: its examples or, under uniform weighting, 1.
    """

    _assignable = ("memory", "scratch")

    weights: Weights
    shared: Nest
    memory: Nest
    scratch: Nest
    survey: Nest
    round: tf.Tensor
    examples: tf.Tensor
    steps: tf.Tensor
    weight: tf.Tensor
    _id: tf.Tensor | None
    _relative_size: Callable[[], tf.Tensor]
    _mean_rate: Callable[[], tf.Tensor]
    _hparams: Callable[[], Mapping[str, tf.Tensor]]
    _loss: Callable[[], tf.Tensor]
    _full_gradient: Callable[[], Weights]

    def __post_init__(self) -> None:
        # With containers of its own, a method may also assign to their entries.
        self.memory, self.scratch = tf.nest.map_structure(lambda t: t, (self.memory, self.scratch))

    @property
    def id(self) -> tf.Tensor:
        """Its place among all clients, from 0, as in `clients.csv`."""
        if self._id is None:
            raise InputError(
                "TFF does not say which client a data set is, so there is no `client.id` here. "
                "Keep what tells clients apart in `memory`, or simulate the run."
            )
        return self._id

    @property
    def relative_size(self) -> tf.Tensor:
        """Its examples over the mean of all clients' examples."""
        return self._relative_size()

    @property
    def rate(self) -> tf.Tensor:
        """The client optimizer's learning rate or, under a schedule, its mean over the steps."""
        return self._mean_rate()

    @property
    def optimizer_hparams(self) -> Mapping[str, tf.Tensor]:
        """The client optimizer's hyperparameters in the round's first step, by name."""
        return self._hparams()

    @property
    def loss(self) -> tf.Tensor:
        """The loss of the received weights on all its training examples, without dropout.

        Each reading takes a pass over the examples. It cannot be read during the local steps.
        """
        return self._loss()

    @property
    def full_gradient(self) -> Weights:
        """The gradient at the received weights over all its training examples, as in training.

        It costs, and may be read, as `loss`. BatchNorm's statistics do not see it.
        """
        return self._full_gradient()


@dataclasses.dataclass
class Server(_View):
    """The server at the end of a round. Every float and count is float64.

    Attributes:
        weights: The weights before this round's step.
        shared: The state that the server keeps and broadcasts. Assign to it to change it.
        survey: The cohort's mean of what `Algorithm.survey` returned.
        round: The number of this round, from 1.
    """

    _assignable = ("shared",)

    weights: Weights
    shared: Nest
    survey: Nest
    round: tf.Tensor
    _counts: Callable[[], tuple[tf.Tensor, tf.Tensor]]
    _population: Callable[[], tf.Tensor]

    @property
    def clients(self) -> tf.Tensor:
        """The number of clients that reported, or under noise for privacy, the configured one."""
        return self._counts()[0]

    @property
    def total_weight(self) -> tf.Tensor:
        """The sum of their weights, by which every mean was divided."""
        return self._counts()[1]

    @property
    def participation(self) -> tf.Tensor:
        """Their share of all training examples or, under uniform weighting, of all clients."""
        return self.total_weight / self._population()


class RoundPart(Declared):
    """The base of `Algorithm` and `Aggregator`. Their schedules count rounds.

    Attributes:
        source: Where the method was published.
        sends_shared: Whether clients read `shared`, so that it counts among the bytes sent down.
        fixed_hparams: The hyperparameters that a session's `set_hparams` may not change.
    """

    registry: ClassVar[Registry]
    source: ClassVar[str] = ""
    sends_shared: ClassVar[bool] = True
    fixed_hparams: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        if "__init__" in vars(cls):
            raise InputError(
                f"{cls.__name__} must not define `__init__`. Declare each keyword as a field, "
                "such as `mu: float = fo.hparam(0.1)`."
            )
        super().__init_subclass__()
        # An inherited name would label the subclass's results as its parent's.
        cls.name = vars(cls).get("name", cls.__name__)
        for field in dataclasses.fields(cls):
            if field.name in vars(cls) and field.name not in cls.__annotations__:
                raise InputError(
                    f"In {cls.__name__}, `{field.name}` needs a type annotation to take effect, "
                    f"as in `{field.name}: {type(field.default).__name__} = ...`."
                )

    def __post_init__(self) -> None:
        overrides.check(type(self))
        self.check()

    def check(self) -> None:
        """Refuses keywords that are out of range. Extend it to refuse a combination of them."""
        vars(self).update(config.checked_options(self))
        curves.curves_of(self)

    def shared(self, weights: Weights) -> Nest:
        """Returns the first value of the state that the server keeps and sends to clients."""
        return ()

    def memory(self, weights: Weights) -> Nest:
        """Returns the first value of the state that each client keeps between its rounds."""
        return ()


def each(function: Callable[..., tf.Tensor], *weights: Weights) -> Weights:
    """Applies a function tensor by tensor, to one or more tuples or lists of tensors.

    Example:
        >>> halved = fo.each(lambda w: w / 2, (tf.ones(3), tf.ones((2, 2))))
    """
    return tuple(function(*tensors) for tensors in zip(*weights, strict=True))


def count_bytes(structure: Nest) -> int:
    """Returns the size of the tensors in a structure."""
    return sum(t.dtype.size * t.shape.num_elements() for t in tf.nest.flatten(structure))


def squared_norm(weights: Weights) -> tf.Tensor:
    """Returns the sum of squares over all the tensors, in their dtype.

    Example:
        >>> float(fo.squared_norm((tf.ones(3), tf.ones((2, 2)))))
        7.0
    """
    return tf.add_n([tf.reduce_sum(tf.square(tensor)) for tensor in weights])
