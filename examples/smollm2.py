"""Shadows a pretrained Llama-style model as it is, and then finds a planted fault.

pip install transformers
python examples/smollm2.py
"""

import argparse
import warnings
from typing import Any

import torch
from torch import Tensor

import conformance

TEXT = "When a norm is slightly wrong nothing crashes, and the model just trains a little worse."


def shadowed_step(model: Any, ids: Tensor, layers: list[str] | None, out: str | None) -> Any:
    with conformance.shadow(model, layers=layers, out=out) as report:
        model(ids, labels=ids, use_cache=False).loss.backward()
    return report


def demonstrate(model: Any, ids: Tensor, layers: list[str] | None = None, out: str | None = None) -> bool:
    """Whether the sound model passes, and the planted fault alone is named."""
    sound = shadowed_step(model, ids, layers, out)
    print(sound)

    victim = "model.layers.1.post_attention_layernorm"
    norm = model.get_submodule(victim)
    forward = norm.forward
    norm.forward = lambda x: 1.02 * forward(x)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "shadow mode")
        faulty = shadowed_step(model, ids, layers, out)
    print(f"\nWith {victim} 2% too large:\n{faulty.first}")
    return sound.ok and [divergence.layer for divergence in faulty.divergences] == [victim]


def load(name: str, blocks: int, dtype: torch.dtype) -> tuple[Any, Tensor]:
    """The model's first blocks with its final norm and head, and a sentence."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    del model.model.layers[blocks:]
    return model, torch.tensor([AutoTokenizer.from_pretrained(name).encode(TEXT)])


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs one step of a pretrained Llama in shadow mode.")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--blocks", type=int, default=2, choices=range(2, 257), metavar="N")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--out", default="reports/shadow", help="where the divergence is saved")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, ids = load(arguments.model, arguments.blocks, getattr(torch, arguments.dtype))
    raise SystemExit(not demonstrate(model.to(device), ids.to(device), out=arguments.out))


if __name__ == "__main__":
    main()
