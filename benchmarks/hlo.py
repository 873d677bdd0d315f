"""Reading a compiled program: what devices exchange, and where they wait for the host."""

import dataclasses
import math
import re

_COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute")
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%\S+ = (?P<shape>.*?) (?P<kind>[a-z][a-z-]*)\(")
_CALLEES = re.compile(r"(?:body|condition|calls|to_apply|_computations?)=(\{[^}]*\}|%[\w.-]+)")


@dataclasses.dataclass(frozen=True)
class Instruction:
    kind: str
    n_bytes: int  # of its result, on one device
    depth: int  # the number of loops around it
    line: str


def instructions(text):
    """Yield what a program's text runs, following loops, branches and calls from its entry."""
    bodies = {}
    for header, body in re.findall(r"^((?:ENTRY )?%\S+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S):
        bodies["ENTRY" if header.startswith("ENTRY") else header] = body.splitlines()

    def walk(name, depth):
        for line in bodies[name]:
            if found := _INSTRUCTION.match(line):
                yield Instruction(found["kind"], _bytes(found["shape"]), depth, line)
                if found["kind"] in ("while", "conditional", "call"):
                    for callee in re.findall(r"%[\w.-]+", " ".join(_CALLEES.findall(line))):
                        yield from walk(callee, depth + (found["kind"] == "while"))

    return walk("ENTRY", 0)


def _bytes(shape):
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shape)
    return sum(
        int(bits or 8) // 8 * math.prod(int(size) for size in sizes.split(",") if size)
        for bits, sizes in arrays
    )


def exchanges(text):
    """Return the instructions that move data between devices."""
    return [each for each in instructions(text) if each.kind.removesuffix("-start") in _COLLECTIVES]


def host_waits(text):
    """Return the branches and the loops of unknown length: a GPU asks the host at each."""
    return [
        each
        for each in instructions(text)
        if each.kind == "conditional"
        or (each.kind == "while" and "known_trip_count" not in each.line)
    ]


def source_of(instruction, text):
    """Return the innermost function of the package that an instruction came from."""

    def section(title):
        rows = re.search(rf"^{title}\n((?:\d+ .*\n)*)", text, re.M)
        return dict(row.split(" ", 1) for row in rows[1].splitlines()) if rows else {}

    def field(name, row):
        found = re.search(rf"{name}=(\d+)", row)
        return found[1] if found else None

    files, functions, places, frames = map(
        section, ("FileNames", "FunctionNames", "FileLocations", "StackFrames")
    )
    frame = field("stack_frame_id", instruction.line)
    while frame in frames:
        place = places[field("file_location_id", frames[frame])]
        file = files[field("file_name_id", place)].strip('"').rpartition("jaxsel/")
        if file[1] and not file[2].startswith("_core"):
            function = functions[field("function_name_id", place)].strip('"')
            return f"{file[2]}: {function.partition('.<locals>')[0]}"
        frame = str(int(field("parent_frame_id", frames[frame])) - 1)
    return "unknown"
