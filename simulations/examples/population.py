"""Population-based training: the worse half is replaced by altered copies of the better half."""

import random

import federated_opt as fo

MEMBERS, GENERATIONS, ROUNDS_EACH = 4, 6, 5
EXPERIMENT = {
    "rounds": GENERATIONS * ROUNDS_EACH,
    "eval_every": ROUNDS_EACH,
    "data": {"partition": "dirichlet", "validation_fraction": 0.2},
    "model": {"name": "linear"},
    "client": {"learning_rate": 0.01},  # It is far too low.
}


def altered_copy(parent: "fo.simulation.Session", rng: random.Random) -> "fo.simulation.Session":
    """Returns a fork in which each rate is up to three times as high, or as low."""
    child, hparams = parent.fork(), parent.get_hparams()
    for role in ("client", "server"):
        rate = hparams[role]["learning_rate"] * 3 ** rng.uniform(-1, 1)
        child.set_hparams({role: {"learning_rate": rate}})
    return child


def validation_loss(member: "fo.simulation.Session") -> float:
    """Trains one generation. A member that diverges ranks last."""
    for _ in range(ROUNDS_EACH):
        row = member.step()
        if member.finished:
            result = member.finish()
            return result.metrics["validation_loss"] if result.status == "completed" else 1e9
    return row["validation_loss"]


def main() -> None:
    """Prints how the winner's rates changed, and its accuracy beside that of the first rates."""
    rng = random.Random(0)
    with fo.simulation.start(EXPERIMENT) as founder:
        members = [altered_copy(founder, rng) for _ in range(MEMBERS)]
        for _ in range(GENERATIONS - 1):
            ranked = sorted(members, key=validation_loss)
            better = [member for member in ranked[: MEMBERS // 2] if not member.finished]
            members = better + [altered_copy(parent, rng) for parent in better]
        winner = min(members, key=validation_loss).finish()
        untuned = founder.finish()

    for change in winner.hparam_changes:
        print("After round {after_round}: {hparam} = {value:.3g}".format(**change))
    for name, result in {"Winner": winner, "First rates": untuned}.items():
        print(f"{name}: test accuracy {result.metrics['test_accuracy']:.3f}")


if __name__ == "__main__":
    fo.simulation.tune_process()
    main()
