"""The contract: every promise that the suite checks, under an id that never changes."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["state", "bitwise", "bounded", "statistical"]


@dataclass(frozen=True)
class Clause:
    id: str
    title: str
    kinds: tuple[Kind, ...]
    text: str


STATE: tuple[Kind, ...] = ("state",)
BITWISE: tuple[Kind, ...] = ("bitwise",)
VALUE: tuple[Kind, ...] = ("bitwise", "bounded")

# fmt: off
_CLAUSES = [
    Clause("RUN-1", "A valid call succeeds", STATE,
           "Construction, forward, backward and `backward_dw` raise nothing on a valid case. An option that "
           "the subject lacks may be refused by raising `NotImplementedError` in its own code, or by "
           "rejecting its keyword."),
    Clause("RUN-2", "A bad call is not silent", STATE,
           "An input of the wrong width, or splits that are negative, too few or do not add up, raise and "
           "leave `main_grad` alone. Splits in a tensor may give an all-NaN output instead. Without a "
           "`main_grad`, a fused layer raises or delivers the gradient to `.grad`. Under the claim "
           "`defined_edges`, a bad routing, row map, order of chunks or target raises, or gives an output "
           "that is not finite."),

    Clause("API-6", "Parameters have the agreed names and shapes", STATE,
           "The parameters have Transformer Engine's names and shapes and the dtype that was asked for, "
           "also after `deepcopy`, `.to()`, `load_state_dict` and construction on the meta device. "
           "A state dict loads whether its experts are separate or single parameters."),
    Clause("API-8", "The result has the agreed form", ("state", "bitwise"),
           "Forward returns `out`, `(out, bias)`, `(out, ln_out)` or `(out, bias, ln_out)`, with the input's "
           "leading dimensions. A returned bias has the parameter's values, and was not applied. It is a "
           "view or a copy, since a reentrant checkpoint would make the parameter itself its own output. "
           "`out` and `dgrad_out` receive the output and the input gradient."),
    Clause("API-10", "Initialisation is honoured", STATE,
           "A new norm has an effective gamma of 1 and a beta of 0, `init_method` sets the weights, and "
           "every parameter is trainable. The same holds after `reset_parameters()` on a layer that was "
           "built on the meta device. With `get_rng_state_tracker`, it runs inside the tracker's `fork`."),
    Clause("API-11", "Results have the activation dtype", STATE,
           "Outputs and a returned bias have the input's dtype, or the autocast dtype under "
           "`torch.autocast`."),

    Clause("VAL-1", "The output is right", VALUE,
           "The output and a returned norm output match the reference. Sums are as good as fp32 in any "
           "order. A product may be rounded to the activation dtype before its bias is added, and so may "
           "the result of each stage and the activated half of a gate. A norm rounds once, unless the "
           "subject declares `narrow_affine`. NaN and infinity do not spread to other rows, and only a ReLU "
           "or a clamp may hide them."),
    Clause("VAL-2", "The input gradient is right", VALUE,
           "The input gradient matches the reference, with the gradient of a returned norm output included. "
           "The gradient between two stages may be rounded to the activation dtype."),
    Clause("VAL-3", "Unfused weight gradients are right", VALUE,
           "Without fusion, `weight.grad` grows by the weight gradient, which may first be rounded to the "
           "activation dtype."),
    Clause("VAL-4", "Bias gradients are right", VALUE,
           "`bias.grad` grows by the fp32 sum of the output gradient over the rows, or by the gradient of a "
           "returned bias."),
    Clause("VAL-5", "Gamma and beta gradients are right", VALUE,
           "The `.grad` of gamma and of beta grows by an fp32 sum over the rows."),
    Clause("VAL-6", "The error of a fused layer looks like rounding", ("statistical",),
           "On normal 16-bit data, the error against float64 is about as large as the permitted roundings "
           "make it, and does not scale the result. This is evidence, not proof."),

    Clause("GRAD-1", "What was used gets a gradient", STATE,
           "Every trainable input and parameter that took part gets a gradient, whatever else is frozen."),
    Clause("GRAD-2", "What was frozen or unused gets None", STATE,
           "A frozen or unused parameter keeps `.grad` None, and a forward pass changes no gradient."),

    Clause("MG-1", "`main_grad` is added to, overwritten or left alone", VALUE,
           "With fusion, backward adds the weight gradient to the caller's own `main_grad`. It overwrites "
           "instead if `is_first_microbatch` was True or the weight has `overwrite_main_grad` set. Without "
           "fusion, and for a frozen weight, a bias, gamma or beta, `main_grad` does not change. Each weight "
           "decides for itself."),
    Clause("MG-2", "The flag and the placeholder follow the weight's attributes", ("state", "bitwise"),
           "If a fused weight has `grad_added_to_main_grad`, it becomes True and autograd gets a "
           "placeholder, which is all zeros under `zero_out_wgrad`. If not, autograd gets None and no flag "
           "appears. In every other case the flag keeps its value."),
    Clause("MG-3", "`main_grad` is written in place, and only there", STATE,
           "Overwriting never reads the old values, so NaN does not survive it. The buffer stays the "
           "caller's, and its neighbours in a flat buffer do not change."),
    Clause("MG-4", "`main_grad` is looked up in backward", STATE,
           "A buffer that is attached or replaced after forward is the one written."),
    Clause("MG-5", "`get_main_grad` supplies the buffer", STATE,
           "For a weight with `__fsdp_param__`, backward calls `get_main_grad()`, writes that buffer and "
           "stores it as `main_grad`. Forward does not call it."),
    Clause("MG-6", "Nothing is rounded on the way into `main_grad`", VALUE,
           "The weight gradient is never rounded to a dtype narrower than that of `main_grad`."),
    Clause("MG-7", "Weights of one shape share one placeholder", STATE,
           "Placeholders of one device, shape and dtype share their storage. Only for subjects that claim "
           "`shared_placeholder`."),
    Clause("MG-8", "A shared placeholder never holds a real gradient", VALUE,
           "The zeros of `zero_out_wgrad` do not become `.grad` storage that another weight or a later "
           "backward writes to, even if no hook clears `.grad`."),
    Clause("MG-10", "Every use of a weight counts", VALUE,
           "A fused weight that is used twice in a graph gets both gradients. Backward visits the uses in "
           "reverse, and each adds or overwrites as its own forward call asked."),
    Clause("MG-11", "A tied weight keeps its ordinary gradient", VALUE,
           "If a fused weight also feeds an ordinary operation, `.grad` gets exactly that operation's part."),
    Clause("MG-12", "No rows is a gradient of zero", BITWISE,
           "For an empty input or an expert without rows, accumulating leaves `main_grad` as it was, "
           "overwriting zeroes it, and `.grad` gets zeros and not None."),
    Clause("DDP-2", "Gradient hooks fire, after `main_grad` is written", STATE,
           "Gradients reach `.grad` through autograd, so the hooks of a data-parallel wrapper fire. By then "
           "the flag is set and `main_grad` is written."),

    Clause("DW-1", "`backward_dw` calls its hooks", STATE,
           "Each `backward_dw()` that has work calls the registered hooks once, after it has written. "
           "A delaying layer's `need_backward_dw()`, if it has one, is True."),
    Clause("DW-2", "A delayed weight gradient waits", STATE,
           "With `delay_wgrad_compute`, `main_grad` does not change before `backward_dw()`."),
    Clause("DW-3", "Delayed gradients accumulate like any other", VALUE,
           "`backward_dw()` runs the oldest queued microbatch and adds to `.grad`. Bias gradients are "
           "complete once the queue is empty. With nothing queued it changes nothing, though it may raise."),

    Clause("MEM-1", "The caller's tensors do not change", STATE,
           "No call changes an input, `m_splits`, an output gradient, a parameter, an earlier result, or the "
           "memory around them, and none moves a parameter."),
    Clause("MEM-2", "Saved activations are freed", STATE,
           "After backward, or after `backward_dw()` with delay, the layer holds no activation, even while "
           "the caller keeps the output."),
    Clause("MEM-3", "Split parameters can be rebound", STATE,
           "Once the caller has given the pieces of `parameters_split` new storage, the old one is freed."),

    Clause("CAT-2", "`noop_cat` copies only when it must", ("state", "bitwise"),
           "Its result equals `torch.cat`'s. It is a view if the pieces lie side by side, in order, in one "
           "storage. Checked where the subject offers `noop_cat`."),
    Clause("CAT-4", "`noop_cat` gives each piece its gradient", BITWISE,
           "Each piece gets its own slice of the result's gradient, whether or not the result is a view."),

    Clause("FP-2", "FP8 casts round to nearest even and saturate", BITWISE,
           "A quantizer gives the bytes of `fp32(x) * scale`, with infinities saturated and NaN kept, and "
           "`dequantize` gives `q * scale_inv` for every scale code. Only for subjects that claim "
           "`quantizers`."),
    Clause("FP-4", "Scales follow from amax", BITWISE,
           "Current, blockwise and MXFP8 scales are the defined function of each block's amax, also where "
           "that is zero, tiny or not finite, and their padding is zero. Only for subjects that claim "
           "`quantizers`."),
    Clause("FP-5", "The amax history is kept", VALUE,
           "Under delayed scaling each slot records `max|x|` of what it quantized or calibrated, and its "
           "history moves once per update. A slot that saw no tensor keeps its history. Checked "
           "where the subject shows `fp8_meta`."),
    Clause("FP-6", "Delayed scales follow the history", VALUE,
           "An update sets the scale to `fp8_max * 2^-margin / amax`, and keeps it where amax is zero or not "
           "finite. Forward scales move as the outermost `autocast` exits with gradients on, and backward "
           "scales after its backward. Checked where the subject shows `fp8_meta`."),
    Clause("FP-12", "FP8 GEMMs multiply the right quantized operands", VALUE,
           "Output, input gradient and weight gradient match the reference on the operands as the recipe "
           "quantizes them, with blocks along the summed dimension. Hopper's narrow accumulator is "
           "permitted, over at most 128 products except in a per-tensor recipe's forward pass. Inside "
           "`autocast(enabled=False)` nothing is quantized, whatever surrounds it. Under "
           "`backward_override`, backward multiplies the original or the dequantized operands by dY as it "
           "is. `fp8_output` and `fp8_grad` quantize the GEMM's result."),
    Clause("FP-13", "Columnwise forms hold the same tensor", BITWISE,
           "A columnwise form is the transpose of the rowwise one, or the tensor quantized along its other "
           "dimension, and `update_usage` frees and rebuilds it. Only for subjects that claim `quantizers`."),
    Clause("FP-14", "Stored weights get the forms that training needs", BITWISE,
           "A weight from `quantized_model_init` has the right bytes, and a real columnwise form once it is "
           "trained, even if it was made under `no_grad`. Only for subjects that claim `quantizers`. For "
           "all, its initial values are kept on request, and `enabled=False` stores nothing."),
    Clause("FP-15", "The weight cache follows `is_first_microbatch`", BITWISE,
           "True quantizes into the cache and False reuses it, bytes and scales together, until the "
           "recipe's class changes. Only for subjects that claim `quantizers`; for others it shows in "
           "FP-12."),
    Clause("FP-16", "A bad shape is refused in forward", STATE,
           "A row count that the recipe cannot take never fails first in backward."),
    Clause("API-19", "FP8 state survives a state dict, a copy and a cast", BITWISE,
           "A layer that loads a state dict has the scales and histories that were saved, and saves them "
           "again. A deep copy has its own, with the same values. Saving and `.to(dtype)` change none."),

    Clause("ATT-6", "A row sees the keys that its mask allows, in forward and in backward", VALUE,
           "Row i has its diagonal at key c = i, or at the bottom right c = i + len_kv - len_q, by each "
           "sequence's real lengths. A causal row sees the keys up to c, and a window (l, r) those from "
           "c - l to c + r. The mask's type wins over the window. In an arbitrary mask, True hides. This is "
           "judged on inputs with which each result lists the keys, or the queries, that went into it."),
    Clause("ATT-7", "Attention's output is right", (*VALUE, "state"),
           "The output is the softmax of the scores times V, for each head with its group's K and V. The "
           "scores are Q K^T, plus a pre-scale bias, scaled, capped, plus a post-scale bias or ALiBi. A sink "
           "adds its exponential to the denominator. Scores are as good as fp32, unless the subject declares "
           "`narrow_scores`. The weights may be rounded to the activation dtype. `return_max_logit` gives "
           "each head's largest score."),
    Clause("ATT-9", "Padding gives zeros, and reaches nothing", VALUE,
           "A padded row, and a row that sees no key, give zeros. They get a gradient of zero, and so does a "
           "key or an element of the bias that no row sees. NaN in padding changes no result."),
    Clause("ATT-10", "Dropout is fair, and backward drops what forward did", (*VALUE, "state", "statistical"),
           "In training, each weight is dropped with the given probability, and the others are divided by "
           "what is left. The mask differs between sequences, heads, rows and calls. It follows from the "
           "default generator's state, or the tracker's unless `sequence_parallel` is set, so recomputation "
           "repeats it. Any such mask will do: the suite reads it from the subject's output."),
    Clause("ATT-15", "Attention's gradients are right", VALUE,
           "Q, K, V, the bias and a learnable sink get the formula's gradients. The weights, their gradient, "
           "that of the scores, and each head's part of dK and dV may be rounded to the activation dtype, "
           "and the rounded output may be used."),
    Clause("ROPE-1", "The rotary angles are right", VALUE,
           "`RotaryPositionEmbedding` gives position * base^(-2k/r), each twice, as good as fp32. That holds "
           "under `torch.autocast` and after a cast to 16 bits. Interpolation needs both its arguments."),
    Clause("ROPE-2", "The rotation is right", VALUE,
           "`apply_rotary_pos_emb` turns each pair (a, b) into (a cos - b sin, b cos + a sin), and backward "
           "turns the gradient back. Other columns pass unchanged. With `fused` it rounds once; without, the "
           "sine, the cosine and the products may be rounded to the activation dtype too."),
    Clause("ROPE-3", "Each token is turned by its own position", VALUE,
           "In `thd`, positions begin again with each sequence. `start_positions` shifts them, and under "
           "context parallelism rank r of n holds chunks r and 2n - 1 - r."),

    Clause("TL-2", "Sublayers are joined by their residual connections", VALUE,
           "Each child of `TransformerLayer` and `MultiheadAttention` gets the tensor that the layer's "
           "arrangement gives it, and each branch is added to the right residual with its bias and its "
           "dropout. Backward follows the same paths, with the same masks. Checked where the children are "
           "Transformer Engine's, and each of them is then held to its own clauses."),
    Clause("TL-3", "Hidden dropout is fair", ("statistical",),
           "`hidden_dropout` drops its share of the elements, with a new mask for each branch and each call. "
           "`drop_path_rate` drops whole slices along the first dimension, except in cross-attention."),
    Clause("TL-4", "Q, K and V are cut, rotated and normalised as agreed", VALUE,
           "Interleaved rows go group by group: its query heads, its key, its value. Otherwise all of Q come "
           "first, then K, then V. Q and K are rotated by each token's place in its sequence, gaps or not, "
           "and then normalised, unless `qk_norm_before_rope`. Checked where TL-2 is."),
    Clause("TL-6", "Without gradients, a block builds no graph", STATE,
           "Under `no_grad`, the output of `TransformerLayer` or `MultiheadAttention` requires no gradient."),
    Clause("TL-7", "A block's error looks like rounding", ("statistical",),
           "Against float64, the error of the whole layer's results is about what its children's roundings "
           "cause. It needs no sight of the children. This is evidence, not proof."),

    Clause("REL-1", "A second run gives the same bits", BITWISE,
           "So does one under another default dtype, or with parameters that are computed from other "
           "tensors. Only for subjects that claim `deterministic`."),
    Clause("REL-2", "A row does not depend on its batch", BITWISE,
           "A row's output and input gradient have the same bits alone as among other rows. Only for "
           "subjects that claim `batch_invariant`."),
    Clause("REL-3", "Experts do not affect each other", BITWISE,
           "NaN in one expert's rows and parameters changes no bit of another's results. Only for subjects "
           "that claim `deterministic`."),
    Clause("REL-4", "Delay and recomputation change no bit", BITWISE,
           "Delay, checkpointing and `save_original_input` give the bits of the plain run. Only for subjects "
           "that claim `deterministic`."),
    Clause("REL-5", "A captured graph replays the layer", BITWISE,
           "Replaying a CUDA graph on new inputs gives the bits of an eager call. Only on a GPU, for "
           "subjects that claim `deterministic`, and with experts or FP8 only if they claim `capturable`."),

    Clause("FS-1", "Sharding changes no result", BITWISE,
           "A wrapped module gives the outputs and input gradients of the unsharded one."),
    Clause("FS-2", "A gathered gradient is the mean over the ranks", BITWISE,
           "Every rank gathers the mean over the ranks of the sum over the microbatches. That includes what "
           "fused layers add to `main_grad`. A mean of zero is gathered as zeros, and not as None."),
    Clause("FS-3", "Edits of `.grad` are written back", BITWISE,
           "After `zero_grad` in either mode, or after a `.grad` is set to None, replaced or changed in "
           "place, the gradients go on as those of the unsharded module would."),
    Clause("FS-4", "A frozen or cleared gradient is gathered as None", STATE,
           "A parameter that is frozen, or whose `.grad` is None on every rank, is gathered with None and "
           "not with zeros, even if its neighbours have gradients."),
    Clause("FS-5", "A parameter that no rank used keeps None", STATE,
           "A backward in which no rank uses a parameter does not give it a gradient."),
    Clause("FS-6", "An optimizer moves what has a gradient, and nothing else", ("state", "bitwise"),
           "On no rank does a parameter without a gradient have a `.grad` for weight decay to act on. The "
           "next forward sees the updated parameters."),
    Clause("FS-7", "Unsynchronised microbatches are reduced once", BITWISE,
           "What was accumulated inside `no_sync()` joins the next reduction, even if that backward does not "
           "use the parameter."),
    Clause("FS-8", "Ranks may use different parameters", BITWISE,
           "A rank that did not use a parameter adds zero to its mean."),

    Clause("API-17", "Tensor-parallel shards have the agreed shapes", STATE,
           "Column mode divides the output features among the ranks, and row mode the input features. A "
           "gate's halves and the pieces of `parameters_split` are each divided on their own."),
    Clause("TP-1", "A parallel layer's output is the unsharded one", VALUE,
           "Each rank gets its features of the output, its tokens under `sequence_parallel`, or all of it. "
           "A row-parallel bias is added once."),
    Clause("TP-2", "A parallel layer's input gradient is the unsharded one", VALUE,
           "A column-parallel layer sums the input gradient over the ranks, even if its weight is frozen. "
           "GroupedLinear leaves that sum to its caller."),
    Clause("TP-3", "A shard's gradient covers every token", VALUE,
           "The raw gradient of a sharded parameter is that shard of the unsharded gradient."),
    Clause("TP-4", "A replicated parameter's gradient is whole, or asks to be summed", VALUE,
           "Each rank has the unsharded gradient, unless the parameter has `sequence_parallel` set. Then "
           "the ranks' gradients add up to it."),
    Clause("TP-5", "Ranks that share FP8 data share its scale", ("state", "bitwise"),
           "Delayed scaling takes the largest amax in `amax_reduction_group`. Under `sequence_parallel`, a "
           "gathered tensor has one scale with any recipe, though `reduce_amax=False` may be refused."),
    Clause("CP-1", "Context-parallel attention gives one rank's results", VALUE,
           "Of n ranks, rank r has chunks r and 2n - 1 - r of each padded sequence, and those rows of a "
           "bias. Together their outputs and gradients are one rank's, by `p2p` with its sends batched or "
           "not, `all_gather` or `a2a`. Partial results may be rounded to the activation dtype. A sink's "
           "gradient is the sum of the ranks', or is whole on each."),

    Clause("MOE-1", "Permuted rows are sorted by expert, and then by token", BITWISE,
           "Each is a copy of its token's row, and carries that route's probability. In an index map -1 is "
           "no expert, and the rows beyond `num_out_tokens` are dropped. `row_id_map` is opaque."),
    Clause("MOE-2", "A token's gradient is the sum of its rows'", VALUE,
           "The sum is taken in fp32, or for an index map perhaps in the activation dtype. A probability "
           "gets the gradient of its row's."),
    Clause("MOE-3", "Unpermuting adds each token's weighted rows", VALUE,
           "The output, and the gradients of the rows and of `merging_probs`, match the reference. Products "
           "and sums are fp32, or for an index map perhaps in the activation dtype."),
    Clause("MOE-4", "What is not routed is zero", BITWISE,
           "A token without a row has a zero output and gradient, and a probability that is not routed has "
           "a zero gradient, also on a rank with no rows. Under the claim `defined_edges`, spare rows and "
           "their gradients are zero too."),
    Clause("MOE-5", "Chunks are taken in the given order", BITWISE,
           "Chunk i of the result is chunk `sorted_index[i]` of the input, with its probabilities. Backward "
           "puts each back. Chunks may be empty."),
    Clause("MOE-6", "Padding adds rows of zeros, and unpadding drops them", BITWISE,
           "Each expert's rows are followed by zeros up to a multiple of `align_size`, by default 16. An "
           "empty expert stays empty. Each layer's backward is the other layer."),
    Clause("CE-1", "The cross-entropy matches the reference", VALUE,
           "The loss is fp32, with smoothing spread over all classes. The mean has shape [1], counts only "
           "the rows that are not ignored, and is 0 without any. Logits may be far from 0, or -inf."),
    Clause("CE-2", "The logits' gradient matches the reference", VALUE,
           "It is the softmax less the smoothed target, times the gradient of that row's loss."),
    Clause("CE-3", "An ignored row has no loss and no gradient", BITWISE,
           "Both are exactly zero, whatever its logits hold."),
    Clause("CE-4", "A sharded vocabulary gives the unsharded results", VALUE,
           "Every rank gets the whole loss, and its shard of the gradient, within the bounds of one rank."),
]
# fmt: on

CLAUSES: dict[str, Clause] = {clause.id: clause for clause in _CLAUSES}
