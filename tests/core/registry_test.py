"""Names, builders and configs."""

import json

import pytest

import federated_opt as fo
from tests.optimizers.own_rules_test import rule_with


@pytest.mark.parametrize("name", ["MyRule", "sgdm", "AdamW"])
def test_own_name_wins_in_any_case(name):
    build = rule_with(lambda w, g: g, name)
    assert type(fo.from_config({"optimizer": name.upper()}).rule) is build.rule
    assert type(fo.from_config(build().get_config()).rule) is build.rule


def test_built_in_keeps_its_config_when_its_name_is_taken():
    rule_with(lambda w, g: g, "adamw")
    built_in = fo.build_adamw()
    assert built_in.get_config()["optimizer"] == "federated_opt:adamw"
    assert fo.from_config(built_in.get_config()).rule == built_in.rule


def test_config_lists_its_wrappers_only_in_an_unusual_order():
    usual = fo.lookahead(fo.proximal(fo.build_sgdm(), 0.1)).get_config()
    other = fo.proximal(fo.lookahead(fo.build_sgdm()), 0.1).get_config()
    assert other == {**usual, "wrappers": ["lookahead", "proximal"]} != usual
    for config, names in ((usual, ["proximal", "lookahead"]), (other, other["wrappers"])):
        rebuilt = fo.from_config(json.loads(json.dumps(config, sort_keys=True)))
        assert [wrapper.name for wrapper in rebuilt.wrappers] == names


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"optimizer": "adamv"}, "Did you mean 'adam"),
        ({"optimizer": "nadam"}, "needs a value for `learning_rate`"),
        ({"beta1": 0.5}, "Did you mean 'beta_1'"),
        ({"learning_rate": {"value": 1}}, "needs `schedule`"),
        ({"accumulate": 2}, r"accumulate\.steps"),
        ({"cautious": True, "wrappers": ["lookahead"]}, "lacks cautious"),
        ({"wrappers": ["lookahead", "lookahead"]}, "apply it once"),
        ({"partition": {"mask": "vectors", "otherwise": "adam"}}, "`otherwise` takes a table"),
    ],
)
def test_bad_config(config, message):
    with pytest.raises(fo.InputError, match=message):
        fo.from_config({"optimizer": "adam", **config})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fo.build_adamw(beta1=0.5), "Did you mean 'beta_1'"),
        (lambda: fo.lookahead(fo.build_adam(), period=2), "Did you mean 'sync_period'"),
        (lambda: fo.lookahead(fo.build_adam), "Call the builder first"),
        (lambda: fo.build_adamw()(), "built already"),
    ],
)
def test_bad_call(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        (dict, "takes a subclass of Rule"),
        (type("Nameless", (fo.Rule,), {}), "needs a class attribute"),
        (type("Own", (fo.Wrapper,), {"befor": lambda: 0}), "Did you mean `before`"),
    ],
)
def test_bad_class(declared, message):
    with pytest.raises(fo.InputError, match=message):
        fo.register(declared)
