"""Any text either runs or gets a message that names its place."""

import contextlib
import os
import re
import subprocess

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastimpl import simulator
from fastimpl.simulator import InvalidPTX, KernelFault, instructions, native
from fastimpl.simulator.parser import MAX_CHARACTERS

SAMPLE = """
.version 8.0
.target sm_90a
.address_size 64
.file 1 "sample.cu"
.const .align 4 .u32 table[2] = {5, 0x10};
.global .u64 pointer = generic(table)+4;
.extern .shared .align 16 .b8 dynamic[];

.func (.param .b32 result) twice(.param .b32 x) {
  .reg .b32 %r<2>;
  ld.param.b32 %r1, [x];
  shl.b32 %r1, %r1, 1;  /* a comment; with } in it */
  st.param.b32 [result+0], %r1;
  ret;
}

.visible .entry k(.param .u64 .ptr .global .align 16 out) .maxntid 128, 1, 1 {
  .reg .pred %p<2>;
  .reg .b32 %r<5>;
  .reg .b64 %rd<3>;
  .loc 1 7 3
  ld.param.u64 %rd1, [out];
  ld.global.u64 %rd2, [pointer];
  ld.u32 %r1, [%rd2];
  mov.u32 %r2, 0;
again:
  {
    .param .b32 a; .param .b32 b;
    st.param.b32 [a], %r1;
    call.uni (b), twice, (a);
    ld.param.b32 %r1, [b];
  }
  add.s32 %r2, %r2, 1;
  setp.ge.u32 %p1, %r2, 3;
  @!%p1 bra again;
  st.shared.v2.b32 [dynamic+8], {%r1, %r2};
  bar.sync 0;
  ld.shared.v2.b32 {%r3, %r4}, [dynamic+8];
  shfl.sync.bfly.b32 %r3|%p1, %r3, 1, 31, -1;
  st.global.v2.b32 [%rd1], {%r3, %r4};  // done
}
.section .debug_str { $L__name: .b8 107, 0 }
"""
TOKENS = re.findall(r"[\w%$]+|\s+|.", SAMPLE)
JUNK = [
    "",
    "9" * 30,
    "-1",
    "4294967296",
    "_",
    "|",
    "\0",
    "\n",
    "٣",
    '"',
    "/*",
    "%tid.x",
    "0f7FC00000",
    "1e999",
    "k",
]

quickly = settings(derandomize=True, database=None, deadline=None, max_examples=1000)


@pytest.fixture(scope="module", autouse=True)
def _short_endless_loops():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTIMPL_SIM_MAX_STEPS", "20000")
        yield


def run(ptx, threads=32):
    guarded = torch.zeros(3, 64, dtype=torch.int32)
    try:
        simulator.load(ptx).get_function("k")((1,), (threads,), (guarded[1],), shared_mem=4096)
    finally:
        assert not guarded[::2].any()
    return guarded[1, :2].tolist()


def run_or_explain(ptx):
    try:
        run(ptx)
    except KernelFault as fault:
        if fault.kind != "launch limit" and not re.search(r"PTX line \d+", str(fault)):
            raise
    except (LookupError, TypeError) as error:
        if not re.search(r"no kernel named|k takes \d+ arguments|does not fit", str(error)):
            raise


def test_the_sample_runs():
    assert run(SAMPLE) == run(SAMPLE.encode() + b"\0") == run(SAMPLE.replace("\n", "\r\n")) == [128, 3]


@quickly
@given(
    st.lists(
        st.tuples(st.integers(0, len(TOKENS) - 1), st.sampled_from(sorted({*TOKENS, *JUNK}))), max_size=3
    )
)
def test_damaged_ptx(edits):
    tokens = list(TOKENS)
    for place, token in edits:
        tokens[place] = token
    run_or_explain("".join(tokens))


def test_ptx_cut_off_anywhere():
    for length in range(len(SAMPLE)):
        run_or_explain(SAMPLE[:length])


@settings(quickly, max_examples=200)
@given(st.text() | st.binary())
def test_what_is_not_ptx_at_all(text):
    with pytest.raises(InvalidPTX, match=r"PTX line \d+"):
        simulator.load(text)


def test_no_entry_of_the_table_can_be_made_to_crash_by_its_operands():
    generator = np.random.default_rng(0)
    narrow = ["0", "1", "4", "16", "-1", "1024", "1152", "0x7fffffff", "0x80000000", "%tid.x", "%r"]
    wide = ["0", "-1", "0x8000000000000000", "0x5100000000000400", "0x4000004000010040", "%out"]
    choices = dict.fromkeys("rn", narrow) | dict.fromkeys("RNSFA", ("%r",)) | dict.fromkeys("LD", ("%rd",))
    choices |= {
        "l": wide,
        "d": ["0d7FF8000000000000", "1e308"],
        "f": ["0f7F800000", "-1e38", "%r"],
        "t": ["end"],
    }
    choices |= {
        "p": ["0", "1", "%p"],
        "P": ["%p"],
        "m": ["[%out]", "[%out+256]", "[1024]", "[1152]", "[%rd]", "[0]"],
    }
    ran = 0
    for line in native.engine().sim_table().decode().splitlines():
        kind, pattern, _ = line.split("\t")
        opcode = re.sub(r"\|[^.]*", "", pattern.split()[0])
        if kind != "instruction" or opcode.startswith("call") or re.search(r"m64n(?!8k|256k)", opcode):
            continue
        for form in instructions.forms(opcode):
            slots = [slot for slot in form.slots if slot.letter != "Q"]
            picks = [", ".join(generator.choice(choices[slot.letter], slot.length)) for slot in slots]
            operands = ", ".join(
                f"{{{p}}}" if slot.length > 1 else p for slot, p in zip(slots, picks, strict=True)
            )
            with contextlib.suppress(KernelFault):
                run(
                    ".target sm_90a .entry k(.param .u64 out) { .reg .b32 %r; .reg .pred %p;"
                    ".reg .b64 %rd, %out; ld.param.u64 %out, [out];"
                    "mbarrier.init.shared.b64 [1152], 1; bar.sync 0;"
                    f"wgmma.fence.sync.aligned; {opcode} {operands}; end: }}",
                    threads=128,
                )
                ran += 1
    assert ran > 1000


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("add.s32 %r2", "add.s32 %r7", r"sample.cu:7 \(PTX line 34: .*%r7 is not a declared register"),
        ("add.s32 %r2", "add.s32 %rd2", "PTX line 34: .*%rd2 has the wrong size"),
        ("add.s32", "add.s32.fast", "unknown instruction .*PTX line 34: .*add.s32.fast"),
        ("%r2, %r2, 1;", "%r2, %r2;", "PTX line 34: .*too few operands"),
        ("%r2, %r2, 1;", "%r2, %r2, %clock;", "PTX line 34: .*%clock is not"),
        ("bra again", "bra away", "PTX line 36: .*no label away"),
        (".address_size 64", ".address_size 32", "PTX line 4: expected 64-bit addresses"),
        ("table[2]", "table[999999999]", "PTX line 6: a variable is limited"),
        (".reg .pred", "{" * 100, "PTX line 19: braces are nested"),
    ],
)
def test_messages(old, new, message):
    with pytest.raises(InvalidPTX, match=message):
        run(SAMPLE.replace(old, new))


def test_the_size_limits():
    with pytest.raises(InvalidPTX, match="the limit is 16,777,216"):
        simulator.load(" " * (MAX_CHARACTERS + 1))
    doubling = "".join(f".func f{i} {{ call f{i + 1}; call f{i + 1}; }}" for i in range(40))
    with pytest.raises(InvalidPTX, match="limited to 131,072 instructions"):
        run(f".target sm_80 {doubling} .func f40 {{ }} .entry k(.param .u64 out) {{ call f0; }}")


@pytest.mark.parametrize("filler", ["/*", '"', "a", "1", " ", "(", "[", ".visible ", ".reg ", "@", ","])
@pytest.mark.parametrize(
    "start", ["", ".entry k(", ".entry k() { ", ".entry k() { mov.b32 ", ".global .u32 x"]
)
def test_long_repetitions_do_not_take_quadratic_time(start, filler):
    with pytest.raises(InvalidPTX):
        simulator.load(f".target sm_80 {start}{filler * 50_000} ?; }}").get_function("k")


def test_text_in_the_ptx_reaches_no_compiler(monkeypatch):
    native.engine()
    for name in ("Popen", "run"):
        monkeypatch.delattr(subprocess, name)
    monkeypatch.delattr(os, "system")
    hostile = SAMPLE.replace("sample.cu", "%n%s\\ @0@ */ #include </dev/zero>").replace("again", "main")
    assert run(hostile) == [128, 3]
    with pytest.raises(KernelFault, match=re.escape("out of bounds at %n%s\\ @0@ */ #include </dev/zero>:7")):
        run(hostile.replace("[%rd1]", "[%rd1+256]"))


def test_a_path_is_not_taken_for_ptx(tmp_path):
    for path in (tmp_path / "kernel", "kernel.ptx"):
        with pytest.raises(TypeError, match=r"not the path .*kernel.*read_text"):
            simulator.load(path)
    with pytest.raises(TypeError, match="str or bytes, not NoneType"):
        simulator.load(None)
