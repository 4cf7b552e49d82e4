"""Random calls of attention and RoPE that mix every option, each run on fastimpl and on refimpl in float64.

The suite's cases have the derived bounds. These reach combinations that no stored case has, and are held to
a few roundings of each tensor's largest value.
"""

import random
from itertools import accumulate

import numpy as np
import torch

import fastimpl
import refimpl
from fastimpl.kernels.dropout import Dropout

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
ROUNDINGS = {torch.float32: 64, torch.bfloat16: 4, torch.float16: 4}


def philox(key, counter):
    """Philox4x32-10 on four arrays of counters."""
    x, y, z, w = (np.asarray(word, np.uint64) for word in np.broadcast_arrays(*counter))
    low, high, word = key & 0xFFFFFFFF, key >> 32, np.uint64(0xFFFFFFFF)
    for _ in range(10):
        a, b = x * np.uint64(0xD2511F53), z * np.uint64(0xCD9E8D57)
        x, y = (b >> np.uint64(32)) ^ y ^ np.uint64(low), b & word
        z, w = (a >> np.uint64(32)) ^ w ^ np.uint64(high), a & word
        low, high = (low + 0x9E3779B9) & 0xFFFFFFFF, (high + 0xBB67AE85) & 0xFFFFFFFF
    return x, y, z, w


def keep_mask(dropout, shape):
    """What keep.cuh says that it keeps."""
    sequence, head, query, key = np.indices(shape, sparse=True)
    draws = philox(dropout.key, (query & ~8, key & ~8, head, sequence))
    return torch.from_numpy(
        np.choose((query & 8) // 8 + (key & 8) // 4, draws) >= dropout.probability * 2**32
    )


def totals(lengths, device):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def disagreements(ours, theirs, dtype, rows=1):
    """The tensors that are too far from the reference's, each with its distance over what is allowed.

    The gradients of a bias and of sinks add up the errors of as many as `rows` queries.
    """
    found = {}
    for name, wanted in theirs.items():
        got, finite = ours[name].double(), wanted.isfinite()
        assert got.shape == wanted.shape, name
        if not torch.equal(got[~finite], wanted[~finite]):
            found[name] = "differs where it should be infinite"
        elif finite.any():
            least = rows**0.5 / 4 + 1 if name in ("core_attention_bias", "softmax_offset") else 1
            allowed = ROUNDINGS[dtype] * torch.finfo(dtype).eps * max(wanted[finite].abs().max(), least)
            if not (ratio := (got - wanted)[finite].abs().max() / allowed) <= 1:
                found[name] = float(ratio)
    return found


class Attention:
    """One call. Padding holds NaN, in the output's gradient too."""

    def __init__(self, seed, device="cpu", longest=70, dtypes=DTYPES):
        self.seed, self.device = seed, torch.device(device)
        self.random = pick = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.dtype, self.format = pick.choice(dtypes), pick.choice(("sbhd", "bshd", "thd"))
        self.plain = pick.random() < 0.4
        self.batch, groups = pick.randint(1, 3), pick.randint(1, 2)
        self.heads = groups * pick.randint(1, 3)
        widths = [pick.choice((8, 16, 24, 40, 64, 72, 128, 136, 256)) for _ in range(2)]
        widths = [pick.choice((64, 128))] * 2 if self.plain else widths
        padded = self.format == "thd" or pick.random() < 0.4
        kind = pick.choice(("", "causal", "causal_bottom_right"))
        kind = f"padding_{kind}".strip("_") if padded else kind or pick.choice(("no_mask", "arbitrary"))
        window = (pick.randint(0, longest), 0 if "causal" in kind else pick.randint(-1, longest))
        self.options = {
            "num_attention_heads": self.heads,
            "num_gqa_groups": groups,
            "kv_channels": tuple(widths),
            "qkv_format": self.format,
            "attn_mask_type": kind,
            "window_size": window if pick.random() < 0.4 else None,
            "bottom_right_diagonal": pick.choice((None, False)),
            "softmax_type": pick.choice(("vanilla", "vanilla", "off-by-one", "learnable")),
            "softcap": self.sometimes(2.5) or 0.0,
            "attention_dropout": self.sometimes(0.25) or 0.0,
            "softmax_scale": self.sometimes(-0.05),
            "return_max_logit": self.sometimes(True),
        }
        self.keywords, self.masks = {}, []
        self.slots = [pick.randint(1, longest), pick.randint(1, longest)]
        real_q, real_k = (self.real_rows(*side, padded) for side in zip(("q", "kv"), self.slots, strict=True))
        self.inputs = {
            "query_layer": self.operand(real_q, self.heads, widths[0]),
            "key_layer": self.operand(real_k, groups, widths[0]),
            "value_layer": self.operand(real_k, groups, widths[1]),
        }
        self.dout = self.operand(real_q, self.heads, widths[1]).flatten(-2)
        self.sinks = self.normal(self.heads).float()
        self.choose_terms(kind)

    def __repr__(self):
        shapes = {name: tuple(x.shape) for name, x in self.inputs.items()}
        return f"seed {self.seed}: {self.dtype}, {self.options}, {shapes}, {list(self.keywords)}"

    def sometimes(self, value):
        return value if not self.plain and self.random.random() < 0.3 else None

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def real_rows(self, side, slots, padded):
        pick = self.random
        lengths = [pick.choice((0, slots, *pick.choices(range(slots), k=4))) for _ in range(self.batch)]
        if self.format == "thd":
            gaps = pick.random() < 0.5
            spans = [length + gaps * pick.randint(0, 20) for length in lengths]
            self.keywords[f"cu_seqlens_{side}"] = totals(lengths, self.device)
            self.keywords[f"cu_seqlens_{side}_padded"] = totals(spans, self.device) if gaps else None
            spans[-1] += pick.choice((0, 3))
            return torch.cat([torch.arange(span) < n for span, n in zip(spans, lengths, strict=True)])
        real = torch.arange(slots) < torch.tensor(lengths if padded else [slots] * self.batch)[:, None]
        self.masks.append(~real[:, None, None].to(self.device))
        if padded and pick.random() < 0.5:
            self.keywords[f"cu_seqlens_{side}"] = totals(lengths, self.device)
        return real.T if self.format == "sbhd" else real

    def operand(self, real, heads, width):
        """Contiguous, a view with gaps between its heads, or a view that is not aligned."""
        before, after = self.random.choice(((0, 0), (8, 16), (1, 2)))
        x = self.normal(*real.shape, heads, before + width + after)[..., before : before + width]
        x[~real] = torch.nan
        return x

    def per_score(self):
        sizes = (self.batch, self.heads, *self.slots)
        return self.normal(*(size if self.random.random() < 0.7 else 1 for size in sizes))

    def choose_terms(self, kind):
        if kind == "arbitrary":
            self.keywords["attention_mask"] = self.per_score() > 0.3
        elif self.masks and "padding" in kind:
            self.keywords["attention_mask"] = tuple(self.masks)
        biases = ["alibi"] if self.format == "thd" else ["alibi", "pre_scale_bias", "post_scale_bias"]
        bias = "no_bias" if self.plain else self.random.choice(["no_bias", *biases])
        self.keywords["core_attention_bias_type"] = bias
        if bias == "alibi":
            self.keywords["alibi_slopes"] = self.sometimes(
                self.normal(self.batch, self.heads).float().abs() / 8
            )
        elif bias != "no_bias":
            self.inputs["core_attention_bias"] = self.per_score().to(
                self.random.choice((self.dtype, torch.float32))
            )

    def results(self, package):
        wide = torch.float64 if package is refimpl else None
        layer = package.DotProductAttention(**self.options, device=self.device, params_dtype=wide)
        inputs = {name: x.detach().to(wide or x.dtype).requires_grad_() for name, x in self.inputs.items()}
        if layer.softmax_offset is not None:
            layer.softmax_offset.data.copy_(self.sinks)
        torch.manual_seed(self.seed)
        if wide and layer.attention_dropout:
            dropout = Dropout.draw(layer.attention_dropout, self.device)
            layer.keep_mask = keep_mask(dropout, (self.batch, self.heads, *self.slots)).to(self.device)
        out, results = layer(**inputs, **self.keywords), {}
        if layer.return_max_logit:
            out, results["max_logit"] = out
        out.backward(self.dout.to(out.dtype))
        trained = {**inputs, **dict(layer.named_parameters())}
        return {"output": out.detach(), **results, **{name: x.grad for name, x in trained.items()}}

    def disagreements(self):
        rows = self.inputs["query_layer"].shape[:-1].numel()
        return disagreements(self.results(fastimpl), self.results(refimpl), self.dtype, rows)


class Rope:
    def __init__(self, seed, device="cpu", longest=6):
        pick, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.dtype, format = pick.choice(DTYPES), pick.choice(("sbhd", "bshd", "thd"))
        ranks, batch, width = (
            pick.choice((1, 1, 2, 3)),
            pick.randint(1, 3),
            pick.choice((2, 7, 24, 32, 64, 128)),
        )
        lengths = [pick.randint(0, longest) * (2 if ranks > 1 else 1) for _ in range(batch)]
        leading = {"sbhd": (lengths[0], batch), "bshd": (batch, lengths[0]), "thd": (sum(lengths) + 2,)}[
            format
        ]
        gap, heads = pick.choice((0, 0, 1, 8)), pick.choice((1, 3, 40))
        both = torch.randn((2, *leading, heads, gap + width), generator=generator).to(device, self.dtype)
        self.t, self.dy = both[..., gap:]
        rotated = pick.choice((width // 2, pick.randint(1, width // 2), max(width // 4, 1))) * 2
        angles = torch.randn((2 * ranks * longest + 5, 1, 1, rotated), generator=generator)
        self.freqs = (angles * pick.choice((1, 1e3, 1e7))).to(device)
        starts = torch.randint(5, (batch,), generator=generator).to(
            device, pick.choice((torch.int32, torch.int64))
        )
        self.keywords = {
            "tensor_format": format,
            "start_positions": pick.choice((None, starts)),
            "interleaved": pick.random() < 0.5,
            "fused": pick.random() < 0.5,
            "cu_seqlens": totals([length * ranks for length in lengths], device),
            "cp_size": ranks,
            "cp_rank": pick.randrange(ranks),
        }

    def __repr__(self):
        return f"{self.dtype}, {tuple(self.t.shape)}, {tuple(self.freqs.shape)}, {self.keywords}"

    def results(self, package):
        t, freqs = (
            x.detach().to(torch.float64 if package is refimpl else x.dtype) for x in (self.t, self.freqs)
        )
        y = package.apply_rotary_pos_emb(t.requires_grad_(), freqs.requires_grad_(), **self.keywords)
        y.backward(self.dy.to(y.dtype))
        return {"y": y.detach(), "dt": t.grad, **({} if self.keywords["fused"] else {"dfreqs": freqs.grad})}

    def disagreements(self):
        return disagreements(self.results(fastimpl), self.results(refimpl), self.dtype)
