import numpy as np


def neg_error(y_true, y_pred):
    return -float(np.abs(y_true - y_pred).mean())


neg_error.higher_is_better = True


def robust():
    import tensorflow_federated as tff

    norm = tff.aggregators.PrivateQuantileEstimationProcess.no_noise(0.1, 0.8, learning_rate=1.0)
    return tff.aggregators.clipping_factory(norm, tff.aggregators.MeanFactory())
