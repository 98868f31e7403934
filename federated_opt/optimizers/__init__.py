"""The rules and wrappers. Importing this package registers all of them."""

from federated_opt.optimizers import (  # noqa: F401
    adabelief,
    adafactor,
    adagrad,
    adam,
    adamp,
    fedopt,
    keras_adapter,
    lamb,
    lion,
    muon,
    one_cycle,
    radam,
    rmsprop,
    schedule_free,
    sgdm,
    wrappers,
    yogi,
)
