"""Writes algorithms.md from the classes' declarations and docstrings."""

from federated_opt.simulation import catalog

_INTRODUCTION = """\
# Algorithms and aggregators

<!-- Generated. Edit the classes' docstrings, and run `make docs`. -->

An algorithm decides how clients step and what the server optimizer steps on. An aggregator decides
how the clients' updates are combined. Their keywords go in the same table as the name, and can be
swept, or scheduled by round. A combination that would compute the wrong thing is refused.
`fedopt algorithms` lists them, and you can [add your own](adding-an-algorithm.md).

```toml
[algorithm]
name = "fedsam"
rho = 0.1

[aggregator]
name = "quantize"
bits = 4
```

FedProx is `client.proximal.mu`, FedAvgM is `server.momentum`, and FedAdam and its kin are
[server optimizers](optimizers.md).

In the equations, `x` is the server's weights, `y` a client's, `g(y)` a batch's gradient and
`d_i = x - y` a client's update. `|.|` is the norm over all tensors, and `D` is what the server
optimizer steps on. States start at zero. Means follow `aggregator.weighting`: by `examples`, or
`uniform`.

`metrics.csv` counts `bytes_up` and `bytes_down` in each round: the weights that training changes,
the algorithm's own messages, and the aggregator's. BatchNorm's statistics bypass the aggregator,
and are averaged. Aggregators that hold every update at once may hold 8 GiB of them, at 8
bytes a value. With the others, memory does not grow with the cohort, apart from clients' states.

[Personal models and baselines](personal-models.md) and [Privacy](privacy.md) have their own pages.
[In stock TFF](stock-tff.md) runs the same classes on TFF's own models.

On the `tff` engine, `aggregator=` also takes any of TFF's aggregation factories, such as
`tff.learning.robust_aggregator()`. In a file, write `aggregator.name = "module:function"` for a
function without arguments that returns one. Its state is checkpointed. `bytes_up` stays empty,
noise of its own does not follow the seed, and no epsilon is reported. An unweighted factory counts
a client that sent NaN as zeros. Secure sums are computed as plain ones, with their rounding.
"""


def page() -> str:
    """Returns algorithms.md."""
    parts = [_INTRODUCTION]
    for table, methods in catalog.list_methods().items():
        parts.append(f"\n## {table.title()}s\n\n| Name | What it does | Follows |\n|---|---|---|\n")
        for name, method in methods.items():
            summary = method["text"].splitlines()[0]
            parts.append(f"| [`{name}`](#{name}) | {summary} | {method['source']} |\n")
        for name, method in methods.items():
            keywords = ", ".join(f"{k}={v['default']!r}" for k, v in method["keywords"].items())
            call = f"`fo.{table}s.{method['class']}({keywords})`"
            details = method["text"].partition("\n")[2]
            parts.append(f"\n### {name}\n\n{call}\n{details}".rstrip() + "\n")
    return "".join(parts)
