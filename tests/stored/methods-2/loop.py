def train(trial):
    for number in range(1, trial.rounds + 1):
        yield {"loss": trial.params["start"] / number}
