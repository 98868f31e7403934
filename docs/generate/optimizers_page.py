"""Writes optimizers.md and algorithms.md from the classes' declarations and docstrings."""

import inspect
import math
import re
from pathlib import Path

import tensorflow as tf

import federated_opt as fo
from federated_opt.simulation import catalog

_INTRODUCTION = """\
# The optimizers

<!-- Written by docs/generate.py; edit the rules' docstrings and run it. -->

`w` is a weight, `g` its gradient and `t = 1, 2, ...` the step. Slots start at zero unless a start
is given. [Using the optimizers](usage.md) covers wrappers and the keywords that all rules share.
Methods that need more than the protocol carries are [algorithms](algorithms.md).

"Adam on the server" can mean three things. For a gradient of 0.01, a rate of 0.1, betas of 0.9
and 0.99, and an `epsilon` or `tau` of 1e-3, the first step is:

| Builder | As in | First step |
|---|---|---|
| `build_fed_adam` | Reddi et al., Algorithm 2 | 0.041482 |
| `build_adam(epsilon_hat=True)` | TFF, Keras | 0.05 |
| `build_adam` | PyTorch, Optax | 0.090909 |

State size is in copies of the weights, for a matrix of 1,000 by 1,000 and default options.

| Rule | Role | State size | Source | Differences from namesakes |
|---|---|---|---|---|
"""

_ALGORITHMS = """\
# Algorithms and aggregators

<!-- Written by docs/generate.py; edit the classes' docstrings and run it. -->

An algorithm decides how clients step and what the server optimizer steps on. An aggregator decides
how the clients' updates are combined. Keywords stand beside the name, and can be swept or scheduled
by round. A combination that would compute the wrong thing is refused. `fedopt algorithms` lists
them, and you can [add your own](adding-an-algorithm.md).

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

`x` is the server's weights, `y` a client's, `g(y)` a batch's gradient and `d_i = x - y` a client's
update. `|.|` is the norm over all tensors, and `D` is what the server optimizer steps on. States
start at zero. Means follow `aggregator.weighting`: by `examples`, or `uniform`.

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


def _state_size(name: str, keywords: dict[str, dict]) -> float:
    required = {key: 10 for key, keyword in keywords.items() if "default" not in keyword}
    state = fo.from_config({"optimizer": name, **required}).initialize(tf.TensorSpec((1000, 1000)))
    return sum(math.prod(value.shape) for value in tf.nest.flatten(state)) / 1e6


def _as_markdown(docstring: str) -> str:
    text, arguments, paper, _ = re.split(r"\n(?:Args|References|Example):\n", docstring)
    items = re.sub(r"^    (\w+):", r"- `\1`:", arguments.replace("\n        ", " "), flags=re.M)
    citation, _, address = " ".join(paper.split()).rpartition(", ")
    return f"{text}\n{items}\n[{citation}]({address})\n"


def page() -> str:
    """Returns optimizers.md."""
    rows, sections = [], []
    for name, rule in fo.list_optimizers().items():
        if builder := getattr(fo, f"build_{name}", None):
            size = f"{_state_size(name, rule['keywords']):.3g}"
            cells = (
                f"[`{name}`](#{name})",
                ", ".join(rule["roles"]),
                size,
                rule["source"],
                rule["differences"],
            )
            rows.append(f"| {' | '.join(cells)} |\n")
            keywords = [
                f"{k}={v['default']}" if "default" in v else k for k, v in rule["keywords"].items()
            ]
            text = _as_markdown(inspect.getdoc(builder))
            sections.append(f"\n## {name}\n\n`fo.build_{name}({', '.join(keywords)})`\n\n{text}")
    return "".join([_INTRODUCTION, *rows, *sections])


def algorithms_page() -> str:
    """Returns algorithms.md."""
    parts = [_ALGORITHMS]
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


if __name__ == "__main__":
    Path(__file__).with_name("optimizers.md").write_text(page())
    Path(__file__).with_name("algorithms.md").write_text(algorithms_page())
