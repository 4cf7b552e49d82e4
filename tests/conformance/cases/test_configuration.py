"""Every option and every value has its words, and a case can be told in them."""

import re

import pytest

from conformance.cases import parse, plan
from conformance.cases.configuration import Setting, in_words, meaning_of
from conformance.engine.checks import CHECKS
from conformance.engine.inputs.distributions import DISTRIBUTIONS
from conformance.layers.attention_options import INTERPOLATIONS
from conformance.layers.composite_options import JOINS, QK_NORMS
from conformance.layers.options import OPTIONS
from conformance.layers.recipes import EVENTS, RECIPES
from conformance.layers.stages import ACTIVATIONS
from conformance.layers.stories import RANDOM_STORIES, STORIES


def test_every_option_has_a_title_of_its_own_and_every_value_a_meaning_of_its_own():
    assert len({option.title for option in OPTIONS.values()}) == len(OPTIONS)
    for name, option in OPTIONS.items():
        assert re.fullmatch(r"[A-Z][^`_]+", option.title), name
        assert option.about.endswith("."), name
        assert all(option.meanings.values()), name
        assert len(set(option.meanings.values())) == len(option.meanings), name
        assert not isinstance(option.default, str) or option.default in option.meanings, name


@pytest.mark.parametrize(
    ("name", "implemented"),
    {
        "data": DISTRIBUTIONS,
        "also": ["none", *CHECKS],
        "activation": ACTIVATIONS,
        "recipe": ["none", *RECIPES],
        "life": EVENTS,
        "story": [*STORIES, *RANDOM_STORIES],
        "interpolate": INTERPOLATIONS,
        "joins": JOINS,
        "qk_norm": QK_NORMS,
    }.items(),
)
def test_the_values_with_a_meaning_are_those_that_are_implemented(name, implemented):
    assert set(OPTIONS[name].meanings) == set(implemented)


def test_a_configuration_has_the_defaults_and_only_the_options_of_its_layer():
    settings = {setting.name: setting for setting in in_words(parse("GroupedLinear:fused:frozen-input+bias"))}
    assert settings["dtype"] == Setting("dtype", "Activation dtype", "bf16", "bfloat16", True)
    assert settings["frozen"].meaning == "the input is frozen; every bias is frozen"
    assert "main_grad" in settings["fused"].meaning
    assert settings["hook"].meaning == "no"
    assert [name for name, setting in settings.items() if not setting.is_default] == ["fused", "frozen"]
    assert "splits" in settings
    assert not {"rows", "heads", "activation"} & set(settings)


def test_events_are_told_in_their_order():
    assert meaning_of("life", "save+train") == "its state dict is saved; then an optimizer step"
    assert meaning_of("life", "none") == "none"


def test_every_case_of_the_quick_level_can_be_told():
    assert all(setting.meaning for case in plan("quick") for setting in in_words(case))
