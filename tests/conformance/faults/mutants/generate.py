"""Every mutant of the files in covered.toml, in a seeded order: any beginning is a uniform sample.

A mutant's id is a hash of the seed, its line and its change, and the order is that of the ids. So an edit
elsewhere in the source neither renames a mutant nor draws another sample.
"""

import ast
import contextlib
import functools
import hashlib
import re
import tomllib
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import libcst
from libcst.metadata import MetadataWrapper, WhitespaceInclusivePositionProvider
from mutmut.mutation.mutators import mutation_operators

import fastimpl
import refimpl

SEED = 0
PYTHON, CUDA = Path(refimpl.__file__).parent, Path(fastimpl.__file__).parent / "kernels"
COVERED = tomllib.loads(Path(__file__).with_name("covered.toml").read_text())


@dataclass(frozen=True)
class Mutant:
    """It has what `planting` asks of an `Edit`."""

    id: str
    file: str
    line: int
    start: int
    old: str
    new: str

    @property
    def in_cuda(self):
        return not self.file.endswith(".py")

    def apply(self, source):
        return source[: self.start] + self.new + source[self.start + len(self.old) :]

    @property
    def source(self):
        return ((CUDA if self.in_cuda else PYTHON) / self.file).read_text()

    def __str__(self):
        old, new = self.old.split(), self.new.split()
        while len(old) > 8 and old[:2] == new[:2]:
            old, new = old[1:], new[1:]
        while len(old) > 8 and old[-2:] == new[-2:]:
            old, new = old[:-1], new[:-1]
        return f"{self.file}:{self.line}: {' '.join(old)} -> {' '.join(new)}"


def python_mutants():
    """A change that Python refuses is no mutant."""
    for mutant in _shuffled(PYTHON, "python", python_changes):
        with contextlib.suppress(SyntaxError):
            compile(mutant.apply(mutant.source), mutant.file, "exec")
            yield mutant


def cuda_mutants():
    """Whether one compiles shows only when it is tried."""
    return iter(_shuffled(CUDA, "cuda", cuda_changes))


@functools.cache
def _shuffled(folder, language, changes):
    mutants, repeats = [], Counter()
    for file in COVERED[language]:
        source = (folder / file).read_text()
        lines = source.split("\n")
        for start, old, new in changes(source):
            line = source.count("\n", 0, start + len(old) - len(old.lstrip()))
            key = tuple("".join(text.split()) for text in (file, lines[line], old, new))
            repeats[key] += 1
            digest = hashlib.sha256(repr((SEED, key, repeats[key])).encode()).hexdigest()
            mutants.append(Mutant(digest[:10], file, line + 1, start, old, new))
    return sorted(mutants, key=lambda mutant: mutant.id)


def python_changes(source):
    """mutmut's operators, on all but annotations. Its own driver would skip constants and decorated code."""
    wrapper = MetadataWrapper(libcst.parse_module(source))
    module, spans = wrapper.module, wrapper.resolve(WhitespaceInclusivePositionProvider)
    line_starts = [0, 0, *accumulate(map(len, source.splitlines(keepends=True)))]
    for node in _nodes(module):
        for kind, _, operator in mutation_operators:
            for changed in operator(node) if isinstance(node, kind) else ():
                start, end = (line_starts[at.line] + at.column for at in (spans[node].start, spans[node].end))
                new = module.code_for_node(changed)
                if isinstance(node, libcst.BaseCompoundStatement):  # its indentation is the module's to write
                    whole = module.deep_replace(node, changed).code
                    new = whole[start : len(whole) - len(source) + end]
                yield start, source[start:end], new


def _nodes(node):
    if not isinstance(node, libcst.Annotation):
        yield node
        for child in node.children:
            yield from _nodes(child)


def _pairs(text):
    return dict(pair.split(":") for pair in text.split())


# mutmut's swaps, as C++ spells them. clang-format puts spaces round a binary operator, and round no other.
_BINARY = _pairs("+:- -:+ *:/ /:* %:/ <<:>> >>:<< &:| |:& ^:& &&:|| ||:&& <:<= <=:< >:>= >=:> ==:!= !=:==")
_BINARY |= _pairs("+=:-= -=:+= *=:/= /=:*= %=:/= <<=:>>= >>=:<<= &=:|= |=:&= ^=:&=")
_WORDS = _pairs("true:false false:true min:max max:min fminf:fmaxf fmaxf:fminf continue:break")
_NOT_CODE = re.compile(
    r'//.*|/\*[\s\S]*?\*/|"(?:\\.|[^"\\])*"|^#(?:pragma|include).*|static_assert[^;]*;', re.M
)
_CUDA_OPERATORS = {
    r"(?<=\s)[-+*/%<>&|^=!]+(?=\s)": _BINARY.get,
    r"\b[a-z]+\b": _WORDS.get,
    r"[!~](?=[\w(])|(?<=[\s(])-(?=[\w(])": lambda _: "",
    r"(?<![\w.])0x[0-9a-fA-F]+(?![\w.]*p)": lambda number: hex(int(number, 16) + 1),
    r"(?<![\w.])(?<![ep][-+])\d+(?=[uUlL]*\b(?!\.))": lambda number: str(int(number) + 1),
    r"(?<![\w.])\d+\.\d*(?:e[-+]?\d+)?": lambda number: repr(float(number) + 1),
    # A statement that is one call, such as a barrier or a store, is left out.
    r"(?:(?<=[;{)] )|(?<=else )|(?<=  ))(?!if|for)[\w.:]+(?:<[^;()]*>)?\([^;{}#]*\);": lambda _: ";",
}


def cuda_changes(source):
    code = _NOT_CODE.sub(lambda found: re.sub(r".", " ", found[0]), source)
    for pattern, change in _CUDA_OPERATORS.items():
        for found in re.finditer(pattern, code):
            if (new := change(found[0])) is not None:
                yield found.start(), source[found.start() : found.end()], new


def statement_at(mutant):
    """The line of the statement that must run for a Python mutant to matter; None outside a function."""
    line = None
    for node in ast.walk(ast.parse(mutant.source)):  # from the outside in
        if isinstance(node, ast.stmt) and node.lineno <= mutant.line <= node.end_lineno:
            if isinstance(node, ast.FunctionDef):  # a default matters when the function is entered
                line = node.body[0].lineno
            elif line:
                line = node.lineno
    return line
