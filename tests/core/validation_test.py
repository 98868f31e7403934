"""The check of one value, and the wording of a refusal."""

import pathlib

import numpy as np
import pytest
import tensorflow as tf

from federated_opt.core import errors, validation
from federated_opt.core.errors import InputError
from federated_opt.core.validation import Range


@pytest.mark.parametrize(
    ("given", "kind", "plain"),
    [
        (3.0, int, 3),
        (3, float, 3.0),
        (np.float32(0.1), float, 0.1),
        (tf.constant(7), int, 7),
        (np.bool_(True), bool, True),
        ("a", list, ["a"]),
        ((1, 2), list, [1, 2]),
        (pathlib.PurePosixPath("a/b"), str, "a/b"),
    ],
)
def test_spelling_with_one_meaning_becomes_plain(given, kind, plain):
    checked = validation.check("key", given, kind)
    assert checked == plain and type(checked) is kind


@pytest.mark.parametrize(
    ("given", "kind", "valid", "message"),
    [
        (2.5, int, None, "a whole number, found 2.5"),
        (True, int, None, "a whole number, found True"),
        (1, bool, None, "true or false, found 1"),
        ("1", float, None, "a number, found '1'"),
        (np.inf, float, validation.FINITE, r"a number in \(-inf, inf\), found inf"),
        (np.nan, float, Range(), r"a number in \[0, inf\), found nan"),
        (0, int, validation.between(1, 2000), "a whole number from 1 to 2,000, found 0"),
    ],
)
def test_refusal_says_what_was_given_and_what_is_allowed(given, kind, valid, message):
    with pytest.raises(InputError, match=f"`key` must be {message}"):
        validation.check("key", given, kind, valid)


def test_range_includes_only_the_ends_that_it_names():
    assert [n in Range(0, 1) for n in (0, 1)] == [True, False]
    assert [n in Range(0, 1, include_low=False, include_high=True) for n in (0, 1)] == [False, True]


@pytest.mark.parametrize(
    ("valid", "value"),
    [(Range(), 1e39), (Range(include_low=False), 1e-60), (Range(integer=True), 2**31)],
)
def test_hyperparameter_must_fit_the_state(valid, value):
    with pytest.raises(InputError, match="in 32 bits"):
        valid.check("key", value)


def test_choice_ignores_case_and_a_typo_gets_a_hint():
    assert validation.check("key", " Mean", str, choices=("mean", "sum")) == "mean"
    message = r"In \[data\]: .*Did you mean 'mean'\? Choose from: mean"
    with pytest.raises(InputError, match=message), errors.errors_in("data"):
        validation.check("key", "maen", str, choices=("mean", "sum"))
