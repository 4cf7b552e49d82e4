"""PTX text to routines, statements and variables. Operands are left as text for the assembler."""

import math
import re
from typing import NoReturn

from fastimpl.simulator.errors import InvalidPTX, excerpt
from fastimpl.simulator.syntax import Routine, Scope, Source, Statement, Unit, Variable

MAX_CHARACTERS = 16 * 2**20
MAX_VARIABLE_BYTES = 2**28
_MAX_NESTING = 64

TYPE_BYTES = {f"{kind}{bits}": bits // 8 for kind in "busf" for bits in (8, 16, 32, 64)}
TYPE_BYTES |= {"bf16": 2, "f16x2": 4, "bf16x2": 4, "pred": 4}
del TYPE_BYTES["f8"]
_SPACES = ("reg", "param", "local", "shared", "global", "const")

# Every pattern is matched at one position and never backtracks far, so parsing takes linear time.
_NAME = r"[A-Za-z_$%][\w$]*+"
_NUMBER = r"\d{1,12}(?!\d)"
_COMMENT = re.compile(r'("[^"\n]*+"?)|//[^\n]*+|/\*.*?(?:\*/|\Z)', re.S)
_SPACE = re.compile(r"\s*+")
_LABEL = re.compile(rf"({_NAME})\s*+:(?!:)", re.A)
_INSTRUCTION = re.compile(rf"(?:@\s*+(!?{_NAME})\s++)?([a-z][\w.:]*+)\s*+([^;]*+);", re.A)
_DIRECTIVE = re.compile(r"(?:\.(?:visible|extern|weak|common)\s++)*+\.(\w++)", re.A)
_TO_SEMICOLON = re.compile(r"([^;]*+);")
_SECTION = re.compile(r"[^{}]*+\{[^{}]*+\}")
_LOC = re.compile(
    rf"\s++({_NUMBER})\s++({_NUMBER})\s++({_NUMBER})"
    rf"(?:\s*+,\s*+function_name[^,\n]*+,\s*+inlined_at\s++({_NUMBER})\s++({_NUMBER})\s++({_NUMBER}))?",
    re.A,
)
_FILE = re.compile(rf'\s++({_NUMBER})\s++"([^"\n]*+)"[^\n]*+', re.A)
_TARGET = re.compile(r"\s++(sm_\d{2,3}[af]?)\b(?:\s*+,\s*+\w++)*+", re.A)
_VERSION = re.compile(r"\s++\d++\.\d++", re.A)
_ADDRESS_SIZE = re.compile(r"\s++64\b")
_HEADER = re.compile(rf"\s*+(?:\(([^()]*+)\)\s*+)?({_NAME})\s*+(?:\(([^()]*+)\))?([^{{;]*+)([{{;])", re.A)
_TUNING = re.compile(r"\.(\w++)([\d,\s]*+)", re.A)
_ATTRIBUTE = re.compile(rf"\s*+\.(?:align\s++({_NUMBER})|(\w++))", re.A)
_DECLARED = re.compile(
    rf"\s*+({_NAME})\s*+(?:<({_NUMBER})>|((?:\[\s*+(?:{_NUMBER})?\s*+\]){{0,8}}))\s*+", re.A
)


def parse(text: str) -> Unit:
    if len(text) > MAX_CHARACTERS:
        raise InvalidPTX(f"the PTX has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    return _Parser(_COMMENT.sub(lambda m: m[1] or " " + "\n" * m[0].count("\n"), text.rstrip("\0"))).unit()


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._at = self._start = 0
        self._line = 1
        self._unit = Unit()
        self._source: Source = ()
        self._sources: dict[tuple[str, ...], Source] = {}

    def unit(self) -> Unit:
        while self._next():
            directive = self._take(_DIRECTIVE, "a directive")
            if directive[1] in ("entry", "func"):
                self._routine(directive[1] == "entry")
            elif directive[1] == "target":
                self._unit.target = self._take(_TARGET, "an architecture such as sm_80")[1]
            elif directive[1] == "version":
                self._take(_VERSION, "a version")
            elif directive[1] == "address_size":
                self._take(_ADDRESS_SIZE, "64-bit addresses")
            elif directive[1] == "section":
                self._take(_SECTION, "a section in braces")
            else:
                self._directive(directive, self._unit.scope)
        if not self._unit.target:
            raise InvalidPTX("PTX line 1: there is no .target directive, so this is not PTX")
        return self._unit

    def _next(self) -> str:
        """Moves to the next statement, and returns its first character."""
        self._take(_SPACE, "")
        self._line += self._text.count("\n", self._start, self._at)
        self._start = self._at
        return self._text[self._at : self._at + 1]

    def _take(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        match = pattern.match(self._text, self._at)
        if not match:
            self._fail(f"expected {what}")
        self._at = match.end()
        return match

    def _fail(self, problem: str) -> NoReturn:
        found = excerpt(self._text[self._start : self._start + 200].partition("\n")[0])
        raise InvalidPTX(f"PTX line {self._line}: {problem}, at {f'`{found}`' if found else 'the end'}")

    def _directive(self, directive: re.Match[str], scope: Scope) -> None:
        name = directive[1]
        if name == "loc":
            position = self._take(_LOC, "a file, a line and a column").groups()
            outer = position[3] and self._sources.get(position[3:], ((int(position[3]), int(position[4])),))
            self._source = ((int(position[0]), int(position[1])), *(outer or ())[-_MAX_NESTING:])
            self._sources[position[:3]] = self._source
        elif name == "file":
            file = self._take(_FILE, "a number and a file name")
            self._unit.files[int(file[1])] = excerpt(file[2], 300)
        elif name in ("pragma", "callprototype", "calltargets"):
            self._take(_TO_SEMICOLON, "a semicolon")
        elif name in _SPACES:
            self._declare(
                f".{name}{self._take(_TO_SEMICOLON, 'a semicolon')[1]}", scope, ".extern" in directive[0]
            )
        else:
            self._fail("unknown directive")

    def _declare(self, text: str, scope: Scope, extern: bool = False) -> list[Variable]:
        text, _, initial = text.partition("=")
        words, align, at = [], 0, 0
        while attribute := _ATTRIBUTE.match(text, at):
            at = attribute.end()
            if attribute[2]:
                words.append(attribute[2])
            elif "ptr" not in words:  # after .ptr, it is the alignment of what is pointed at
                align = int(attribute[1])
        type_ = next((word for word in words if word in TYPE_BYTES), None)
        if not type_ or words[0] not in _SPACES or align & (align - 1) or align > 2**16:
            self._fail("expected a state space, a type and an alignment that is a power of two")
        element = TYPE_BYTES[type_] * (2 if "v2" in words else 4 if "v4" in words else 1)
        values = [value for value in re.sub(r"[\s{}]", "", initial).split(",") if value]
        declared = []
        for part in text[at:].split(","):
            name = _DECLARED.fullmatch(part)
            if not name or (words[0] == "reg" and (name[3] or element != TYPE_BYTES[type_])):
                self._fail("expected the name of a variable or of a scalar register")
            if words[0] == "reg" and name[2]:
                scope.numbered[name[1]] = (int(name[2]), type_)
            elif words[0] == "reg":
                scope.registers[name[1]] = type_
            else:
                sides = re.findall(r"\[\s*(\d*)", name[3] or "")
                size = element * math.prod(int(side) if side else len(values) for side in sides)
                if size > MAX_VARIABLE_BYTES or len(values) * TYPE_BYTES[type_] > size:
                    self._fail(
                        f"a variable is limited to {MAX_VARIABLE_BYTES:,} bytes, and its values to its size"
                    )
                variable = Variable(
                    name[1], words[0], type_, size, align or element, extern, values, self._line
                )
                declared.append(scope.variables.setdefault(name[1], variable))
        return declared

    def _routine(self, is_kernel: bool) -> None:
        header = self._take(_HEADER, "a name, parameters and a body")
        scope = Scope(self._unit.scope)
        results, params = (
            [v for text in (group or "").split(",") if text.strip() for v in self._declare(text, scope)]
            for group in (header[1], header[3])
        )
        if scope.registers or scope.numbered or any(v.space != "param" for v in results + params):
            self._fail("parameters must be in the .param space")
        tuning = {
            name: tuple(int(number[:12]) for number in numbers.replace(",", " ").split())
            for name, numbers in _TUNING.findall(header[4])
        }
        if header[5] == "{":
            routine = Routine(header[2], is_kernel, results, params, tuning, self._line)
            self._unit.routines[routine.name] = routine
            self._source = ()
            self._body(routine.body, scope)

    def _body(self, body: list[Statement], scope: Scope) -> None:
        scopes = [scope]
        label = ""
        while scopes:
            first, scope = self._next(), scopes[-1]
            if first == "{":
                if len(scopes) > _MAX_NESTING:
                    self._fail(f"braces are nested more than {_MAX_NESTING} deep")
                scopes.append(Scope(scope))
                self._at += 1
            elif first in ("}", ";"):
                del scopes[len(scopes) - (first == "}") :]
                self._at += 1
            elif first == ".":
                directive = self._take(_DIRECTIVE, "a directive")
                if directive[1] == "branchtargets":
                    scope.jump_tables[label] = (
                        self._take(_TO_SEMICOLON, "a semicolon")[1].replace(",", " ").split()
                    )
                else:
                    self._directive(directive, scope)
            elif match := _LABEL.match(self._text, self._at):
                label, self._at = match[1], match.end()
                if label in scope.labels:
                    self._fail("this label is defined twice")
                scope.labels[label] = len(body)
            else:
                guard, opcode, operands = self._take(
                    _INSTRUCTION, "an instruction or a closing brace"
                ).groups("")
                body.append(Statement(guard, opcode, operands, self._line, self._source, scope))
