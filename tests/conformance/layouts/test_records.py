"""Records of a small model in one process, as before and after an upgrade."""

import itertools
import shutil
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import conformance
from conformance.cli import main
from conformance.errors import UsageError
from conformance.layouts import record, shards, sketches
from conformance.layouts.comparison import compare

SAMPLES = Path(__file__).parents[2] / "formats" / "version1" / "steps"


def network(dtype=torch.float32, dropout=0.0, width=96):
    torch.manual_seed(0)
    layers = [nn.Linear(16, width), nn.GELU(), nn.Dropout(dropout), nn.LayerNorm(width), nn.Linear(width, 80)]
    return nn.Sequential(*layers).to(dtype)


def recorded(folder, model, microbatches=1, seed=0):
    x = torch.randn(32, 16, generator=torch.Generator().manual_seed(seed)).to(model[0].weight.dtype)

    def step():
        for part in x.chunk(microbatches):
            (model(part).float().sin().mean() / microbatches).backward()

    conformance.record_step(step, model, folder)
    return folder


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(3))
def test_another_order_of_summation_agrees(tmp_path, dtype, seed):
    result = compare(*(recorded(tmp_path / str(n), network(dtype), n, seed) for n in (1, 4)))
    assert (result.verdict, result.not_checked) == ("6 gradients agree to within rounding", {})
    assert any(row.difference for row in result.gradients)


def one_element(gradient):
    return gradient + 0.001 * gradient.norm() * (torch.arange(gradient.numel()) == 7000).view_as(gradient)


@pytest.mark.parametrize(
    ("spoil", "look"),
    [
        (lambda gradient: gradient / 2, "is half as large"),
        (lambda gradient: gradient * 1.001, "is 1.001 times as large"),
        (torch.neg, "has the opposite sign"),
        (torch.zeros_like, "is zero in the second record"),
        (lambda gradient: gradient / 0, "is not finite in the second record"),
        (lambda gradient: gradient.roll(64, 0), "differs by"),
        (one_element, "differs by 0.00"),
    ],
)
def test_a_wrong_gradient_is_named_and_described(tmp_path, spoil, look):
    model = network()
    model[4].weight.register_hook(spoil)
    result = compare(recorded(tmp_path / "a", network()), recorded(tmp_path / "b", model))
    assert (result.agrees, result.culprit.place) == (False, "4: gradient of weight")
    assert result.culprit.look.startswith(look)


@pytest.mark.parametrize(
    ("factors", "look"),
    [
        ([1.1, 0.9], "the same step again moved it by 0.2 "),
        ([1, 50], "the same step again moved it by 49"),
        ([2, 2, torch.nan, 2], "it was not finite when the step ran again"),
    ],
)
def test_a_gradient_that_changes_from_call_to_call_cannot_widen_its_own_limit(tmp_path, factors, look):
    model, each = network(), itertools.cycle(factors)
    model[4].weight.register_hook(lambda gradient: gradient * next(each))
    steady, racing = recorded(tmp_path / "a", network()), recorded(tmp_path / "b", model)
    for which, result in (("second", compare(steady, racing)), ("first", compare(racing, steady))):
        assert (result.agrees, result.culprit.place) == (False, "4: gradient of weight")
        assert result.culprit.look.startswith(f"is not repeatable in the {which} record")
    assert look in compare(steady, racing).culprit.look


def test_last_bits_that_change_from_call_to_call_are_rounding(tmp_path):
    model, each = network(), itertools.cycle([1, 1 + 2**-23])
    model[4].weight.register_hook(lambda gradient: gradient * next(each))
    assert compare(recorded(tmp_path / "a", network()), recorded(tmp_path / "b", model)).agrees


@pytest.mark.parametrize(("dim", "word"), [(0, "rows"), (1, "columns")])
@pytest.mark.parametrize("factor", [0, 0.5, 2, -1])
def test_a_small_part_of_a_fused_weight_is_judged_by_itself(tmp_path, dim, word, factor):
    def fused(folder, factor, microbatches=1):
        model, scales = network(torch.bfloat16), torch.ones(80, 96, dtype=torch.bfloat16)
        scales.narrow(dim, 0, 32).fill_(factor / 512)  # as the queries' gradient is beside the values'
        model[4].weight.register_hook(lambda gradient: gradient * scales)
        return recorded(tmp_path / folder, model, microbatches)

    right = fused("a", 1)
    assert compare(right, fused("b", 1, microbatches=4)).agrees
    (row,) = compare(right, fused("c", factor)).differing
    assert row.difference < row.limit
    assert row.look.startswith(f"differs in its small {word}")


def test_none_is_not_zero(tmp_path):
    def with_unused(folder, gradient):
        model = network()
        model.unused = nn.Parameter(torch.ones(3))
        model.unused.grad = gradient
        return recorded(tmp_path / folder, model)

    none, zero = with_unused("a", None), with_unused("b", torch.zeros(3))
    assert compare(none, zero).culprit.look == "is None in the first record and zero in the second"
    assert compare(zero, none).culprit.look == "is None in the second record and zero in the first"
    assert compare(none, with_unused("c", None)).untrained == ["unused"]


def test_a_module_still_fills_the_list_that_it_is_given(tmp_path):
    class WithAuxiliaryLoss(nn.Linear):
        def forward(self, x, losses):
            losses.append(self.weight.sum())
            return super().forward(x)

    def step():
        y = model(torch.ones(4), losses := [])
        (y.sum() + sum(losses)).backward()

    conformance.record_step(step, model := WithAuxiliaryLoss(4, 1), tmp_path)
    assert model.weight.grad.tolist() == [[2, 2, 2, 2]]


def test_a_sparse_gradient_agrees_with_the_dense_one(tmp_path):
    def embedded(folder, sparse):
        model = nn.Embedding.from_pretrained(
            torch.arange(80.0).view(10, 8).cos(), freeze=False, sparse=sparse
        )
        conformance.record_step(lambda: model(torch.tensor([1, 4, 1])).sin().sum().backward(), model, folder)
        return folder

    assert compare(embedded(tmp_path / "a", False), embedded(tmp_path / "b", True)).agrees


def test_parameters_that_would_share_a_name_are_refused(tmp_path):
    model = nn.Linear(4, 4)
    model.module = nn.Linear(4, 4)
    with pytest.raises(ValueError, match=r"weight and module\.weight have one name"):
        conformance.record_step(lambda: None, model, tmp_path)


def test_an_older_record_does_not_stand_in_for_a_step_that_failed(tmp_path):
    first, second = (recorded(tmp_path / name, network()) for name in "ab")
    with pytest.raises(ZeroDivisionError):
        conformance.record_step(lambda: 1 / 0, network(), second)
    with pytest.raises(UsageError, match="cannot read rank 0"):
        compare(first, second)


def test_an_activation_that_differs_alone_is_named(tmp_path):
    model = network()
    model[1].forward = lambda x: 2 * nn.functional.gelu(x)
    model[2].forward = lambda x: x / 2
    result = compare(recorded(tmp_path / "a", network()), recorded(tmp_path / "b", model))
    assert result.agrees
    assert result.not_checked["These activations differ, though no gradient shows it"][0] == "1: output"


def test_a_frozen_parameter_is_named(tmp_path):
    model = network()
    model[3].bias.requires_grad_(False)
    row = compare(recorded(tmp_path / "a", network()), recorded(tmp_path / "b", model)).culprit
    assert (row.place, row.look) == ("3: gradient of bias", "is None in the second record")


@pytest.mark.parametrize(
    ("forward", "place"),
    [
        (lambda x: nn.functional.gelu(x, approximate="tanh"), "1: output"),
        (lambda x: nn.functional.gelu(x.detach() + 2 * (x - x.detach())), "1: input gradient"),
    ],
)
def test_a_module_without_parameters_is_named(tmp_path, forward, place):
    model = network()
    model[1].forward = forward
    assert (
        compare(recorded(tmp_path / "a", network()), recorded(tmp_path / "b", model)).culprit.place == place
    )


def test_the_model_is_left_as_one_plain_step_leaves_it(tmp_path):
    def after(call):
        model = nn.Sequential(network(dropout=0.5), nn.BatchNorm1d(80))
        model[1].bias.grad = torch.ones(80)

        def step():
            (loss := model(torch.arange(64.0).view(4, 16)).cos().sum()).backward()
            return loss

        return [call(step, model), *(p.grad for p in model.parameters()), *model.buffers(), torch.rand(1)]

    plain = after(lambda step, _: step())
    torch.testing.assert_close(
        after(lambda *both: conformance.record_step(*both, tmp_path)), plain, rtol=0, atol=0
    )


def test_gradients_that_rounding_decides_are_never_called_equal(tmp_path):
    def cancelling():
        model = network(torch.bfloat16)[:1].append(nn.LayerNorm(96, elementwise_affine=False))
        model[0].bias.data.fill_(1000)
        return model

    result = compare(recorded(tmp_path / "a", cancelling()), recorded(tmp_path / "b", cancelling()))
    assert (result.agrees, result.verdict) == (False, "No gradient could be judged")


@pytest.mark.parametrize(
    ("loose", "agrees", "verdict"),
    [
        (2, True, "4 gradients agree to within rounding, and 2 could not be judged"),
        (3, False, "Only 3 of 6 gradients could be judged"),
    ],
)
def test_most_gradients_must_be_judged(tmp_path, loose, agrees, verdict):
    first, second = (recorded(tmp_path / name, network()) for name in "ab")
    (rank,) = record.read(second)
    for entry in list(rank.header.parameters.values())[:loose]:
        entry.noise = 1000.0
    rank.write(second)
    result = compare(first, second)
    assert (result.agrees, result.verdict) == (agrees, verdict)


def test_a_step_that_cannot_be_repeated_is_refused(tmp_path):
    model, batches = network(), iter(torch.randn(9, 4, 16))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, reason in [
        (lambda: None, "did not call the model"),
        (lambda: model(torch.ones(16)), "left no gradient"),
        (lambda: model(next(batches)).sum().backward(), "other data"),
        (lambda: (model(torch.ones(16)).sum().backward(), optimizer.step()), "changed 0.weight"),
    ]:
        with pytest.raises(ValueError, match=reason):
            conformance.record_step(step, model, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_model_whose_layers_skip_their_hooks_is_refused(tmp_path):
    model = network()
    model.forward = model[0].forward  # as a graph that was compiled earlier does
    with pytest.raises(ValueError, match="rounding cannot be measured"):
        recorded(tmp_path, model)


def test_records_of_different_things_are_refused(tmp_path):
    first, moved = recorded(tmp_path / "a", network()), network()
    moved[4].weight.data[70, 90] += 0.001
    for second, reason in [
        (first, "the same recording"),
        (recorded(tmp_path / "b", network()[:4]), "only one has the parameter 4.bias"),
        (recorded(tmp_path / "c", network(width=64)), r"0.weight, .* \[96, 16\] and \[64, 16\]"),
        (recorded(tmp_path / "d", moved), "4.weight does not have the same values"),
        (recorded(tmp_path / "e", network(), seed=1), "other values"),
    ]:
        with pytest.raises(UsageError, match=reason):
            compare(first, second)


def test_dropout_is_refused_only_between_layouts(tmp_path):
    first, second = (recorded(tmp_path / name, network(dropout=0.5)) for name in "ab")
    assert compare(first, second).agrees
    (rank,) = record.read(second)
    rank.header.layout = "2 ranks"
    rank.write(second)
    with pytest.raises(UsageError, match="set dropout to 0"):
        compare(first, second)


def test_a_damaged_or_partial_record_is_refused_by_name(tmp_path):
    file = recorded(tmp_path, network()) / "rank0.safetensors"
    (rank,), data = record.read(tmp_path), file.read_bytes()
    for damaged in (
        data[:-9],
        data[:-1] + bytes([data[-1] ^ 1]),
        data.replace(b'\\"draws\\": false', b'\\"draws\\":  true'),
    ):
        file.write_bytes(damaged)
        with pytest.raises(UsageError, match=r"rank0.safetensors: it is damaged"):
            record.read(tmp_path)
    rank.header.ranks = 2
    rank.write(tmp_path)
    with pytest.raises(UsageError, match="cannot read rank 1"):
        record.read(tmp_path)
    shutil.copy(file, tmp_path / "rank1.safetensors")
    with pytest.raises(UsageError, match="is not rank 1 of the recording"):
        record.read(tmp_path)
    rank.header.format = 2
    rank.write(tmp_path)
    with pytest.raises(UsageError, match="newer than this release"):
        record.read(tmp_path)


def test_a_record_keeps_to_its_limit_and_says_what_it_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(record, "MAX_BYTES", 110_000)
    first, second = (recorded(tmp_path / name, network()) for name in "ab")
    assert (first / "rank0.safetensors").stat().st_size <= record.MAX_BYTES
    assert compare(first, second).unjoined
    monkeypatch.setattr(record, "MAX_BYTES", 9_000)
    with pytest.raises(ValueError, match="limit"):
        recorded(tmp_path / "c", network())
    with pytest.raises(UsageError, match="larger than the limit"):
        record.read(first)


@pytest.mark.parametrize(("dim", "stride"), [(0, 1), (0, 2), (1, 1)])
@pytest.mark.parametrize("banded", [False, True])
def test_the_sketches_of_shards_add_up_to_the_wholes(dim, stride, banded):
    whole = torch.randn(200, 132, generator=torch.Generator().manual_seed(0))
    pieces = whole.chunk(2 * stride, dim)
    held = [torch.cat(pieces[index::2], dim) for index in range(2)]
    total = sum(
        shards.Shard("", "", part, dim, stride, index, 2).sketch(part, banded)
        for index, part in enumerate(held)
    )
    torch.testing.assert_close(total, shards.Shard("", "", whole).sketch(whole, banded))
    assert sketches.norm(total) == pytest.approx(float(whole.norm()), rel=0.05)


def test_the_command_names_the_culprit_and_writes_a_page_of_text(tmp_path):
    def model(factor):
        built = network()
        built.add_module("<b>", nn.Linear(80, 8))
        built[-1].bias.register_hook(lambda gradient: gradient * factor)
        return built

    folders = [str(recorded(tmp_path / str(n), model(factor))) for n, factor in enumerate((1, 1, 2))]
    assert CliRunner().invoke(main, ["compare", *folders[:2]]).exit_code == 0
    result = CliRunner().invoke(main, ["compare", *folders[::2]])
    assert result.exit_code == 1
    assert "First: <b>: gradient of bias is twice as large." in result.output
    assert f"<dt>torch</dt><dd>{torch.__version__}</dd>" in (tmp_path / "2/compare.html").read_text()
    assert (
        "&lt;b&gt;: gradient of bias</code></a> is twice as large"
        in (tmp_path / "2/compare.html").read_text()
    )


def test_the_stored_sample_of_version_1_agrees_with_a_new_record(tmp_path):
    model = nn.Sequential(nn.Linear(16, 8), nn.Tanh())
    for parameter in model.parameters():
        parameter.data = torch.arange(parameter.numel()).view_as(parameter) % 7 / 16 - 0.125
    x = torch.arange(64).view(4, 16) % 5 / 4
    conformance.record_step(lambda: model(x).sum().backward(), model, tmp_path)
    assert compare(SAMPLES, tmp_path).agrees
