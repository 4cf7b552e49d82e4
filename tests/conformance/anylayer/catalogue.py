"""Operators for measuring `check`: for each, a reference, correct variants and faulty ones."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Family:
    inputs: Callable  # takes a function that makes tensors, and the size of the batch
    reference: Callable
    correct: dict[str, Callable]
    faulty: dict[str, Callable]  # a name that ends in "fp32" is below the rounding of 16 bits

    def arguments(self, dtype, seed):
        generator = torch.Generator().manual_seed(seed)

        def make(*shape, scale=1.0, shift=0.0, classes=0):
            if classes:
                return torch.randint(classes, shape, generator=generator)
            return (torch.randn(shape, generator=generator) * scale + shift).to(dtype).requires_grad_()

        return self.inputs(make, (24, 33, 48)[seed % 3])


def inside(dtype, function):
    """Computes in `dtype`, and rounds once at the end."""

    def run(*args):
        wide = [a.to(dtype) if a.is_floating_point() else a for a in args]
        return function(*wide).to(args[0].dtype)

    return run


def fused(function):
    return inside(torch.float32, function)


def truncating(function):
    def run(*args):
        exact = inside(torch.float64, function)(args[0].double(), *args[1:])
        near = exact.detach().to(args[0].dtype)
        cut = torch.where(near.abs() > exact.abs(), torch.nextafter(near, torch.zeros_like(near)), near)
        return (exact + (cut - exact).detach()).to(args[0].dtype)

    return run


def grad_edited(x, edit):
    """x, with `edit` applied to its gradient."""
    x = x.view_as(x)
    if x.requires_grad:
        x.register_hook(edit)
    return x


def through(dtype, x):
    return x.to(dtype).to(x.dtype)


def coarser(x):
    """Rounded to a few bits fewer than its dtype has: fp16 for fp32, bf16 for fp16."""
    return through(torch.float16 if x.dtype == torch.float32 else torch.bfloat16, x)


def layer_norm(x, w, b, eps=1e-5, correction=0):
    centred = x - x.mean(-1, keepdim=True)
    variance = centred.square().sum(-1, keepdim=True) / (x.shape[-1] - correction)
    return centred * torch.rsqrt(variance + eps) * w + b


def layer_norm_detached_mean(x, w, b):
    centred = x - x.mean(-1, keepdim=True).detach()
    return centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + 1e-5) * w + b


def rms_norm(x, w, eps=1e-6, columns=None):
    inner = x.float() if x.itemsize < 4 else x
    return w * (inner * torch.rsqrt(inner[..., :columns].square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def softmax(x, extra=0.0):
    e = (x - x.amax(-1, keepdim=True)).exp()
    return e / (e.sum(-1, keepdim=True) + extra)


def gelu_tanh(x, cubic=0.044715):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * x * x * x)))


def cross_entropy(x, labels, ignored_count=False):
    kept = labels != 0
    losses = (x.logsumexp(-1) - x.gather(1, labels[:, None])[:, 0]) * kept
    return losses.sum() / (len(labels) if ignored_count else kept.sum())


def labelled(make, n):
    labels = make(n, classes=101)
    labels[1] = 0
    return make(n, 101, scale=2), labels


def attention(q, k, v, diagonal=1, width=None):
    scores = q @ k.mT / math.sqrt(width or q.shape[-1])
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(diagonal)
    return scores.masked_fill(hidden, -math.inf).softmax(-1) @ v


def online_attention(q, k, v):
    """As flash attention does it: probabilities rounded before they are normalised."""
    scores = q.float() @ k.float().mT / math.sqrt(q.shape[-1])
    scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    e = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    return (through(q.dtype, e) @ v.float() / e.sum(-1, keepdim=True)).to(q.dtype)


def chunked(a, b, step, accumulator=torch.float32):
    total = torch.zeros(len(a), b.shape[1], dtype=accumulator)
    for left, right in zip(a.float().split(step, 1), b.float().split(step), strict=True):
        total = (total + left @ right).to(accumulator)
    return total.to(a.dtype)


def mlp(x, w1, w2, activation=F.gelu, correction=0):
    return activation(layer_norm(x, 1, 0, correction=correction) @ w1) @ w2


def mlp_inputs(make, n):
    return make(n, 48), make(48, 96, scale=0.15), make(96, 40, scale=0.1)


def rotary(x, base=10000.0):
    half = x.shape[-1] // 2
    angles = torch.arange(len(x))[:, None] * 20 * base ** (-torch.arange(half) / half)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b = x[:, 0::2], x[:, 1::2]
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(1)


def rotary_complex(x):
    half = x.shape[-1] // 2
    angles = torch.outer(torch.arange(len(x)) * 20.0, 1 / 10000.0 ** (torch.arange(half) / half))
    turned = torch.view_as_complex(x.float().reshape(len(x), half, 2)) * torch.polar(
        torch.ones_like(angles), angles
    )
    return torch.view_as_real(turned).flatten(1).to(x.dtype)


def without_last_row(grad):
    return torch.cat([grad[:-1], torch.zeros_like(grad[-1:])])


FAMILIES = {
    "layer_norm": Family(
        lambda make, n: (make(n, 72, shift=0.5), make(72, scale=0.3, shift=1), make(72, scale=0.3)),
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        {
            "eager": layer_norm,
            "fused": fused(layer_norm),
            "float64": inside(torch.float64, layer_norm),
            "one pass": fused(
                lambda x, w, b: (
                    (x - x.mean(-1, True))
                    / (x.square().mean(-1, True) - x.mean(-1, True) ** 2 + 1e-5).sqrt()
                    * w
                    + b
                )
            ),
        },
        {
            "unbiased variance": fused(lambda *a: layer_norm(*a, correction=1)),
            "eps 1e-6, fp32": fused(lambda *a: layer_norm(*a, eps=1e-6)),
            "detached mean": fused(layer_norm_detached_mean),
            "gamma's gradient 1% large": fused(
                lambda x, w, b: layer_norm(x, grad_edited(w, lambda g: g * 1.01), b)
            ),
            "truncates, 16 bits": truncating(layer_norm),
        },
    ),
    "rms_norm": Family(
        lambda make, n: (make(2, n, 65, scale=0.02), make(65, scale=0.3, shift=1)),
        rms_norm,
        {
            "fused": fused(rms_norm),
            "torch": lambda x, w: F.rms_norm(x, w.shape, w, 1e-6),
            "divides": fused(lambda x, w: x * w / (x.norm(dim=-1, keepdim=True) ** 2 / len(w) + 1e-6).sqrt()),
        },
        {
            "eps 1e-5": fused(lambda x, w: rms_norm(x, w, 1e-5)),
            "drops the last column": fused(lambda x, w: rms_norm(x, w, columns=-1)),
            "0.5% large": fused(lambda x, w: rms_norm(x, w) * 1.005),
        },
    ),
    "softmax": Family(
        lambda make, n: (make(n, 300),),
        lambda x: x.softmax(-1),
        {
            "eager": softmax,
            "fused": fused(softmax),
            "exp2": fused(lambda x: F.normalize(torch.exp2(x * math.log2(math.e)), p=1, dim=-1)),
            "by logsumexp": fused(lambda x: (x - x.logsumexp(-1, True)).exp()),
        },
        {
            "zeros": lambda x: x * 0,
            "padding in the sum": fused(lambda x: F.pad(x, (0, 20)).softmax(-1)[:, :-20]),
            "eps in the sum, fp32": fused(lambda x: softmax(x, 1e-3)),
            "last row's gradient lost": lambda x: grad_edited(x, without_last_row).softmax(-1),
        },
    ),
    "peaked_softmax": Family(
        lambda make, n: (make(n, 5, scale=6, shift=20),),
        softmax,
        {
            "torch": lambda x: x.softmax(-1),
            "by logsumexp": fused(lambda x: (x - x.logsumexp(-1, True)).exp()),
        },
        {"detached sum": fused(lambda x: x.exp() / x.exp().sum(-1, True).detach())},
    ),
    "geglu": Family(
        lambda make, n: (make(n, 80, scale=2), make(n, 80)),
        lambda a, b: F.gelu(a, approximate="tanh") * b,
        {
            "eager": lambda a, b: gelu_tanh(a) * b,
            "fused": fused(lambda a, b: gelu_tanh(a) * b),
            "by sigmoid": fused(
                lambda a, b: a * b * (math.sqrt(8 / math.pi) * (a + 0.044715 * a**3)).sigmoid()
            ),
        },
        {
            "sigmoid form": fused(lambda a, b: a * (1.702 * a).sigmoid() * b),
            "erf form, fp32": fused(lambda a, b: F.gelu(a) * b),
            "short constant, fp32": fused(lambda a, b: gelu_tanh(a, 0.0447) * b),
            "truncates, 16 bits": truncating(lambda a, b: gelu_tanh(a) * b),
        },
    ),
    "swiglu": Family(
        lambda make, n: (make(n, 80), make(n, 80)),
        lambda a, b: F.silu(a) * b,
        {"eager": lambda a, b: a / (1 + (-a).exp()) * b, "fused": fused(lambda a, b: a * a.sigmoid() * b)},
        {
            "half the derivative": fused(lambda a, b: a * a.sigmoid().detach() * b),
            "clamps the gate": fused(lambda a, b: F.silu(a.clamp(max=2.5)) * b),
            "coarse inner value, fp32": lambda a, b: coarser(F.silu(a)) * b,
        },
    ),
    "cross_entropy": Family(
        labelled,
        lambda x, labels: F.cross_entropy(x, labels, ignore_index=0),
        {
            "eager": cross_entropy,
            "fused": fused(cross_entropy),
            "float64": inside(torch.float64, cross_entropy),
        },
        {
            "counts ignored labels": fused(lambda x, labels: cross_entropy(x, labels, True)),
            "smooths labels": fused(lambda x, y: F.cross_entropy(x, y, ignore_index=0, label_smoothing=0.01)),
            "ignores grad_output": lambda x, y: grad_edited(fused(cross_entropy)(x, y), torch.ones_like),
        },
    ),
    "attention": Family(
        lambda make, n: (make(1, 2, n, 32), make(1, 2, n, 32), make(1, 2, n, 32)),
        attention,
        {
            "torch": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
            "online": online_attention,
            "fused": fused(attention),
        },
        {
            "sees one key ahead": fused(lambda *a: attention(*a, diagonal=2)),
            "scale of a padded width": fused(lambda *a: attention(*a, width=33)),
            "dk 1% small": fused(lambda q, k, v: attention(q, grad_edited(k, lambda g: g * 0.99), v)),
        },
    ),
    "matmul": Family(
        lambda make, n: (make(n, 512), make(512, 24)),
        torch.matmul,
        {"split K": lambda a, b: chunked(a, b, 64), "float64": inside(torch.float64, torch.matmul)},
        {
            "drops a term": lambda a, b: a[:, :-1] @ b[:-1],
            "narrow accumulator, 16 bits": lambda a, b: chunked(a, b, 16, a.dtype),
            "narrow operand, fp32": lambda a, b: coarser(a) @ b,
            "truncates, 16 bits": truncating(torch.matmul),
        },
    ),
    "mlp": Family(
        mlp_inputs,
        lambda x, w1, w2: F.gelu(F.layer_norm(x, x.shape[-1:]) @ w1) @ w2,
        {"eager": mlp, "fused": fused(mlp), "float64": inside(torch.float64, mlp)},
        {
            "truncates, 16 bits": truncating(mlp),
            "unbiased variance": fused(lambda *a: mlp(*a, correction=1)),
            "0.5% large": fused(lambda *a: mlp(*a) * 1.005),
            "sigmoid GELU": fused(lambda *a: mlp(*a, lambda h: h * (1.702 * h).sigmoid())),
            "drops a hidden unit": fused(lambda x, w1, w2: mlp(x, w1[:, :-1], w2[:-1])),
        },
    ),
    "relu_mlp": Family(
        mlp_inputs,
        lambda *a: mlp(*a, F.relu),
        {"fused": fused(lambda *a: mlp(*a, F.relu)), "by where": lambda *a: mlp(*a, lambda h: h * (h > 0))},
        {
            "leaks": fused(lambda *a: mlp(*a, F.leaky_relu)),
            "gradient not masked": fused(lambda *a: mlp(*a, lambda h: h + (h.relu() - h).detach())),
        },
    ),
    "rotary": Family(
        lambda make, n: (make(n, 32),),
        rotary_complex,
        {"eager": rotary, "fused": fused(rotary)},
        {"another base": lambda x: rotary(x, 10010.0)},
    ),
}


def applies(fault, dtype):
    return not fault.endswith("16 bits" if dtype == "fp32" else "fp32")
