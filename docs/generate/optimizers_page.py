"""Writes optimizers.md from the rules' declarations and docstrings."""

import inspect
import math

import docstrings
import tensorflow as tf

import federated_opt as fo

_INTRODUCTION = """\
# The optimizers

<!-- Generated. Edit the rules' docstrings, and run `make docs`. -->

In the equations, `w` is a weight, `g` its gradient and `t = 1, 2, ...` the step. The other letters
are slots, the tensors that an optimizer keeps for each weight. They start at zero unless a start is
given. [Using the optimizers](usage.md) covers wrappers and the keywords that all rules share.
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


def _state_size(name: str, keywords: dict[str, dict]) -> float:
    required = {key: 10 for key, keyword in keywords.items() if "default" not in keyword}
    state = fo.from_config({"optimizer": name, **required}).initialize(tf.TensorSpec((1000, 1000)))
    return sum(math.prod(value.shape) for value in tf.nest.flatten(state)) / 1e6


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
            text = docstrings.as_markdown(inspect.getdoc(builder).partition("\nExample:")[0])
            sections.append(f"\n## {name}\n\n`fo.build_{name}({', '.join(keywords)})`\n\n{text}")
    return "".join([_INTRODUCTION, *rows, *sections])
