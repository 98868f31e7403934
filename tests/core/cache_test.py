"""The cache of what is slow to make."""

import pytest

from federated_opt.core.cache import Cache


def test_value_that_was_used_longest_ago_is_made_again():
    cache, made = Cache(2), []
    for key in "abacab":
        assert cache.get(key, lambda key=key: made.append(key)) is None
    assert made == list("abcb")


def test_failure_is_not_kept():
    cache = Cache(1)
    with pytest.raises(ZeroDivisionError):
        cache.get("key", lambda: 1 / 0)
    assert [cache.get("key", lambda: 2), cache.get("key", lambda: 3)] == [2, 2]
