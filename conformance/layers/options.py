"""The options of a case. Each is declared once, in one of the classes that `Options` derives from.

Stored ids rely on the names, the defaults and the order, so those never change. A new option goes at the end
of its family's class, or else of `FeatureOptions`.
"""

from dataclasses import dataclass, fields, replace
from typing import Any

from conformance.layers.attention_options import AttentionOptions
from conformance.layers.composite_options import CompositeOptions
from conformance.layers.expert_options import ExpertOptions
from conformance.layers.feature_options import FeatureOptions
from conformance.layers.layer_options import LayerOptions
from conformance.layers.loop_options import LoopOptions
from conformance.layers.option import Option
from conformance.layers.registry import DESCRIPTIONS


@dataclass(frozen=True)
class Options(CompositeOptions, ExpertOptions, AttentionOptions, FeatureOptions, LoopOptions, LayerOptions):
    """An id spells the options of the last base first."""

    def settings(self) -> dict[str, Any]:
        """What the options set in the layer's description, or else in its constructor."""
        found: dict[str, Any] = {"shape": [self.width]}
        for name, declared in OPTIONS_OF[self.layer].items():
            if isinstance(declared.keyword, str):
                found[declared.keyword] = getattr(self, name)
            elif declared.keyword:
                found |= declared.keyword(self)
        return found

    def recipe_keywords(self) -> dict[str, Any]:
        """What the options that differ from their defaults set in the case's recipe."""
        found: dict[str, Any] = {}
        for name, declared in OPTIONS_OF[self.layer].items():
            if declared.recipe_keyword and getattr(self, name) != declared.default:
                found |= declared.recipe_keyword(self)
        return found


def _declared(name: str, declared: Option) -> Option:
    layers = tuple(layer for layer in declared.layers if name not in DESCRIPTIONS[layer].without)
    return replace(declared, layers=layers)


OPTIONS = {one.name: _declared(one.name, one.metadata["option"]) for one in fields(Options) if one.metadata}
OPTIONS_OF = {
    layer: {name: declared for name, declared in OPTIONS.items() if layer in declared.layers}
    for layer in DESCRIPTIONS
}


def takes(layer: str, name: str) -> bool:
    """Whether the layer has that option."""
    return name in OPTIONS_OF[layer]
