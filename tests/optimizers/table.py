"""The optimizers of the contract suite: every registered rule, and some combinations."""

import federated_opt as fo

_KEYWORDS = {
    "one_cycle_adamw": {"weight_decay": 1e-3, "cycle_length": 10},
    # After two equal gradients, a smaller epsilon would turn rounding errors into full steps.
    "soap": {"epsilon": 1e-2},
}
RULES = list(fo.list_optimizers())


def _rule(name):
    builder = getattr(fo, f"build_{name}")
    return lambda rate=0.05, **more: builder(rate, **{**_KEYWORDS.get(name, {}), **more})


BUILDERS = {
    **{name: _rule(name) for name in RULES},
    "auto": lambda rate=0.05, **more: fo.build_auto(20, scale=rate, **more),
    "rmsprop_centered": lambda rate=0.05: fo.build_rmsprop(rate, momentum=0.5, centered=True),
    "scheduled_clipped_masked": lambda rate=0.05: fo.build_adamw(
        fo.schedules.Cosine(rate, 10),
        beta_1=fo.schedules.OneCycleMomentum(0.95, 10),
        amsgrad=True,
        global_clipnorm=1.0,
        weight_decay_mask="matrices",
    ),
    "wrapped": lambda rate=0.05: fo.average_weights(
        fo.lookahead(fo.proximal(fo.build_sgdm(rate, 0.5), 0.1), sync_period=2)
    ),
    "frozen": lambda rate=0.05: fo.freeze(fo.build_adamp(rate, nesterov=True), "vectors"),
    "accumulated_cautious": lambda rate=0.05: fo.accumulate(
        fo.cautious(fo.build_adamw(rate, global_clipnorm=1.0)), steps=2
    ),
    "partitioned": lambda rate=0.05: fo.partition(
        "matrices", fo.build_adam(rate), fo.lookahead(fo.build_dog(1.0, 0.01), sync_period=2)
    ),
}
