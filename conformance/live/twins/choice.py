"""Reads shadow mode's `twins` argument."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any, Literal

from torch import nn

OWN_CODE = "float64"
Twin = nn.Module | Callable[..., Any] | Literal["float64"]
Twins = Mapping[str | type, Twin]


def twins_by_name(model: nn.Module, twins: Twins) -> dict[str, Twin]:
    """The twin of each module that has one. Where two keys match, the first counts."""
    if not isinstance(twins, Mapping):
        raise TypeError(f'twins must be a dict, such as {{"*.mlp": "float64"}}, not {type(twins).__name__}')
    modules = dict(model.named_modules())
    found: dict[str, Twin] = {}
    for key, twin in reversed(list(twins.items())):
        if not isinstance(key, str | type):
            raise TypeError(f"a key of twins must be a pattern or a class, not a {type(key).__name__}")
        if isinstance(twin, type) or not (callable(twin) or (isinstance(twin, str) and twin == OWN_CODE)):
            raise TypeError(f'a twin must be a function, a module instance or "{OWN_CODE}", not {twin!r}')
        names = [name for name, module in modules.items() if _matches(key, name, module)]
        if not names:
            raise ValueError(f"twins has {key!r}, which is no module of the model, by name or by class")
        found |= dict.fromkeys(names, twin)
    for name, twin in found.items():
        if isinstance(twin, nn.Module):
            _require_same_parameters(name or "the model", modules[name], twin)
    return {name: found[name] for name in modules if name in found}


def _matches(key: str | type, name: str, module: nn.Module) -> bool:
    return isinstance(module, key) if isinstance(key, type) else fnmatchcase(name, key)


def _require_same_parameters(name: str, module: nn.Module, twin: nn.Module) -> None:
    ours, theirs = (
        {f"{key} {list(value.shape)}" for key, value in one.named_parameters(remove_duplicate=False)}
        for one in (module, twin)
    )
    if ours != theirs:
        only_ours, only_theirs = (
            ", ".join(sorted(rest)) or "nothing" for rest in (ours - theirs, theirs - ours)
        )
        raise ValueError(
            f"{name} and its twin need the same parameters, but it alone has {only_ours}, and the twin alone "
            f"{only_theirs}. A twin that is a function, twin(module, *inputs), can read them as they are"
        )
