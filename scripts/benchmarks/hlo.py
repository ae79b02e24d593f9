"""Count what one trip of an optimised GPU program's outermost loop does, from its text."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

ASSUMED_TRIPS = 2
"""For a loop whose length the data decide."""
_NO_LAUNCH = {
    "add-dependency",
    "after-all",
    "bitcast",
    "constant",
    "get-tuple-element",
    "opt-barrier",
    "parameter",
    "tuple",
}
_HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+))\[([\d,]*)\]")


class Instruction(NamedTuple):
    name: str
    shape: str
    operation: str
    rest: str

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.rest.partition(")")[0])

    @property
    def sizes(self) -> list[int]:
        """In bytes, of each result."""
        return [
            max(int(bits or 8) // 8, 1) * math.prod(int(n) for n in lengths.split(",") if n)
            for _, bits, lengths in _ARRAY.findall(self.shape)
        ]

    def called(self, *roles: str) -> list[str]:
        found = re.findall(rf"\b(?:{'|'.join(roles)})=(\{{.*?\}}|\S+)", self.rest)
        return re.findall(r"%([\w.-]+)", " ".join(found))


class Event(NamedTuple):
    """Something that a trip does `times` times: a launch, or a wait for the host."""

    instruction: Instruction
    times: int
    n_bytes: int = 0
    is_sync: bool = False


class Program:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, dict[str, Instruction]] = {}
        current: dict[str, Instruction] = {}
        for line in text.splitlines():
            if header := _HEADER.match(line):
                current = self.computations[header[2]] = {}
                if header[1]:
                    self.entry = current
            elif parts := _INSTRUCTION.match(line):
                current[parts[1]] = Instruction(*parts.groups())

    def one_trip(self) -> list[Event]:
        loops = [self._trip(i, 1) for i in self.entry.values() if i.operation == "while"]
        return max(map(list, loops), key=len)

    def _trip(self, loop: Instruction, times: int) -> Iterator[Event]:
        yield from self._events(*loop.called("body"), times)
        if _trip_count(loop) is None:
            yield from self._events(*loop.called("condition"), times)
            yield Event(loop, times, is_sync=True)

    def _events(self, computation: str, times: int) -> Iterator[Event]:
        for instruction in self.computations[computation].values():
            operation = instruction.operation
            if operation == "while":
                count = _trip_count(instruction)
                yield from self._trip(instruction, times * (count or ASSUMED_TRIPS))
                if count is None:  # the test that ends it
                    yield from self._events(*instruction.called("condition"), times)
                    yield Event(instruction, times, is_sync=True)
            elif operation == "conditional":
                branches = instruction.called(r"\w+_computations?")
                yield Event(instruction, times, is_sync=True)
                yield from max((list(self._events(b, times)) for b in branches), key=len)
            elif operation in ("call", "async-start", "fusion-start"):
                yield from self._events(*instruction.called("to_apply", "calls"), times)
            elif _launches(instruction):
                yield Event(instruction, times, self._written(instruction))

    def _written(self, instruction: Instruction) -> int:
        """An update in place writes only its slice, and a library's workspace does not count."""
        sizes = instruction.sizes
        if "cublas" in instruction.rest.partition("backend_config")[0] and len(sizes) > 1:
            return sum(sizes[:-1])
        total = sum(sizes)
        if instruction.operation == "fusion":
            inner = self.computations[instruction.called("calls")[0]]
            for update in inner.values():
                if update.operation == "dynamic-update-slice":
                    total -= sum(update.sizes) - sum(inner[update.operands[1]].sizes)
        return max(total, 0)


def _launches(instruction: Instruction) -> bool:
    is_free = instruction.operation in _NO_LAUNCH or instruction.operation.endswith("-done")
    return not is_free and "AllocateBuffer" not in instruction.rest


def _trip_count(loop: Instruction) -> int | None:
    known = re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.rest)
    return int(known[1]) if known else None
