"""Fine-tunes distilgpt2 on fastimpl's layers, under shadow mode, and then finds a planted fault.

    pip install transformers
    python examples/distilgpt2.py

Without a GPU the kernels run in the simulator, which is why there are so few tokens.
"""

import argparse
import copy
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import conformance
import fastimpl

TEXTS = [
    "A fused layer adds its weight gradient straight into a buffer that the optimizer owns.",
    "When that goes wrong nothing crashes, and the model just trains a little bit worse than it should.",
]
TOKENS = 16
LEARNING_RATE = 1e-3


def fuse(model: Any) -> Any:
    """A copy of a GPT-2 whose norms and projections are fastimpl's. Attention and embeddings stay."""
    model = copy.deepcopy(model)
    width, eps = model.config.n_embd, model.config.layer_norm_epsilon
    options: dict[str, Any] = {"fuse_wgrad_accumulation": True, "device": model.device}
    for block in model.transformer.h:
        attention, mlp = block.attn, block.mlp
        qkv = fastimpl.LayerNormLinear(width, 3 * width, eps, **options)
        attention.c_attn = load(qkv, norm(block.ln_1, "layer_norm_") | projection(attention.c_attn))
        attention.c_proj = load(fastimpl.Linear(width, width, **options), projection(attention.c_proj))
        fused_mlp = fastimpl.LayerNormMLP(width, mlp.c_fc.nf, eps, activation="gelu", **options)
        weights = projection(mlp.c_fc, "fc1_") | projection(mlp.c_proj, "fc2_")
        block.mlp = load(fused_mlp, norm(block.ln_2, "layer_norm_") | weights)
        block.ln_1 = block.ln_2 = nn.Identity()
    final = fastimpl.LayerNorm(width, eps, device=model.device)
    model.transformer.ln_f = load(final, norm(model.transformer.ln_f))
    return model


def norm(layer: Any, prefix: str = "") -> dict[str, Tensor]:
    return {f"{prefix}weight": layer.weight, f"{prefix}bias": layer.bias}


def projection(conv1d: Any, prefix: str = "") -> dict[str, Tensor]:
    """GPT-2 stores a weight as [in, out]."""
    return {f"{prefix}weight": conv1d.weight.T, f"{prefix}bias": conv1d.bias}


def load(layer: Any, values: dict[str, Tensor]) -> Any:
    for name, parameter in layer.named_parameters():
        parameter.data.copy_(values[name])
        if parameter.ndim == 2:
            parameter.main_grad = torch.zeros_like(parameter)
    return layer


def train_step(model: Any, microbatches: list[Tensor], bf16: bool) -> float:
    """Accumulates the microbatches' gradients, takes one step of SGD, and returns the mean loss."""
    total = 0.0
    for ids in microbatches:
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=bf16):
            hidden = model.transformer(ids[None, :-1], use_cache=False).last_hidden_state[0]
        loss = F.cross_entropy(model.lm_head(hidden.float()), ids[1:]) / len(microbatches)
        loss.backward()
        total += loss.item()
    for parameter in model.parameters():
        grad = getattr(parameter, "main_grad", parameter.grad)
        parameter.data.sub_(grad, alpha=LEARNING_RATE)
        grad.zero_()
    return total


def plant_fault(layer: Any) -> None:
    """Makes the layer overwrite `main_grad` on every call, so that only the last microbatch counts."""
    forward = layer.forward
    layer.forward = lambda inp: forward(inp, is_first_microbatch=True)


def demonstrate(original: Any, microbatches: list[Tensor], steps: int, out: str) -> bool:
    """Whether the losses follow the original's, the sound model passes, and the planted fault is named."""
    fused = fuse(original.eval())  # no dropout, so that the two can be compared
    expected = [train_step(original, microbatches, bf16=False) for _ in range(steps)]
    # Each call of the model is a step for shadow mode. The second is the first that has to accumulate.
    with conformance.shadow(fused.transformer, steps=[2], out=out) as sound:
        found = [train_step(fused, microbatches, bf16=True) for _ in range(steps)]
    print("step  original (fp32)  fastimpl (bf16)")
    for step, (theirs, ours) in enumerate(zip(expected, found, strict=True), 1):
        print(f"{step:4}  {theirs:15.4f}  {ours:15.4f}")
    gap = max(abs(theirs - ours) for theirs, ours in zip(expected, found, strict=True))
    progress = expected[0] - expected[-1]
    print(f"The losses differ by at most {gap:.4f}, and the original's fell by {progress:.4f}.\n\n{sound}")

    victim = f"h.{len(fused.transformer.h) // 2}.attn.c_proj"
    plant_fault(fused.transformer.get_submodule(victim))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "shadow mode")
        with conformance.shadow(fused.transformer, steps=[2], out=out) as faulty:
            train_step(fused, microbatches, bf16=True)
    print(f"\nWith a fault planted in {victim}:\n{faulty.first}")
    named = [divergence.layer for divergence in faulty.divergences]
    return gap < progress / 10 and sound.ok and named == [victim]


def main() -> None:
    from transformers import AutoTokenizer, GPT2LMHeadModel

    parser = argparse.ArgumentParser(description="Trains distilgpt2 on fastimpl's layers, in shadow mode.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2: a hub name or a folder")
    parser.add_argument("--steps", type=int, default=3, choices=range(2, 101), metavar="N")
    parser.add_argument("--out", default="reports/shadow", help="where the divergence is saved")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"The kernels run {'on the GPU' if device == 'cuda' else 'in the simulator'}.")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    microbatches = [torch.tensor(tokenizer.encode(text)[: TOKENS + 1], device=device) for text in TEXTS]
    model: Any = GPT2LMHeadModel.from_pretrained(arguments.model)
    raise SystemExit(not demonstrate(model.to(device), microbatches, arguments.steps, arguments.out))


if __name__ == "__main__":
    main()
