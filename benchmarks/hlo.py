"""Reading a compiled program: what devices exchange, and where they wait for the host."""

import dataclasses
import math
import re

_COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute")
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%\S+ = (?P<shape>.*?) (?P<kind>[a-z][a-z-]*)\(")
_CALLEES = re.compile(r"(?:body|condition|calls|to_apply|_computations?)=(\{[^}]*\}|%[\w.-]+)")


# These only name or regroup arrays, or steer other operations, and so launch nothing.
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_PLUMBING = ("_core/branching", "_core/batching", "_core/compiling", "_core/devices")
_CONTROL = {"while", "conditional", "call"}


@dataclasses.dataclass(frozen=True)
class Instruction:
    kind: str
    sizes: tuple[int, ...]  # the bytes of each array of its result, on one device
    line: str
    loops: tuple["Instruction", ...]  # those around it, outermost first
    times: float  # that it runs in one call of the program

    @property
    def n_bytes(self):
        return sum(self.sizes)

    @property
    def depth(self):
        return len(self.loops)

    @property
    def launches(self):
        return self.kind not in _FREE | _CONTROL and not self.kind.endswith("-done")

    @property
    def known_turns(self):
        found = re.search(r'known_trip_count":\{"n":"(\d+)"', self.line)
        return found and int(found[1])

    @property
    def site(self):
        """The name that `benchmarks.turns` gave a loop or a branch."""
        found = re.search(r'op_name="[^"]*(site\d+)\)*/(?:while|cond)"', self.line)
        return found and found[1]

    def turns(self, share):
        """Return how often a loop's body runs each time that the loop is reached."""
        return share(self.site, 0) if self.known_turns is None else self.known_turns


def _once(site, part):
    return 1


def instructions(text, share=_once):
    """Yield what a program's text runs, following loops, branches and calls from its entry.

    ``share(site, part)`` says how often an open loop's body, or each branch, runs when reached.
    """
    bodies = {}
    for header, body in re.findall(r"^((?:ENTRY )?%\S+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S):
        bodies["ENTRY" if header.startswith("ENTRY") else header] = body.splitlines()

    def walk(name, loops, times):
        for found in filter(None, map(_INSTRUCTION.match, bodies[name])):
            own = Instruction(found["kind"], _sizes(found["shape"]), found.string, loops, times)
            callees = re.findall(r"%[\w.-]+", " ".join(_CALLEES.findall(own.line)))
            yield own
            if own.kind == "while":
                (test, body), turns = callees, own.turns(share)
                yield from walk(body, (*loops, own), times * turns)
                if own.known_turns is None:
                    yield from walk(test, (*loops, own), times * (turns + 1))
            elif own.kind in _CONTROL:
                for part, callee in enumerate(callees):
                    taken = 1 if own.kind == "call" else share(own.site, part)
                    yield from walk(callee, loops, times * taken)

    return walk("ENTRY", (), 1)


def _sizes(shape):
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shape)
    return tuple(
        int(bits or 8) // 8 * math.prod(int(size) for size in sizes.split(",") if size)
        for bits, sizes in arrays
    )


def exchanges(text):
    """Return the instructions that move data between devices."""
    return [each for each in instructions(text) if each.kind.removesuffix("-start") in _COLLECTIVES]


def host_waits(text, share=_once):
    """Return how often a GPU asks the host: at each branch, and at each test of an open loop."""
    return sum(
        each.times * (1 if each.kind == "conditional" else each.turns(share) + 1)
        for each in instructions(text, share)
        if each.kind == "conditional" or (each.kind == "while" and each.known_turns is None)
    )


def launches(text, share=_once):
    """Return how many operations run one after another."""
    return sum(each.times for each in instructions(text, share) if each.launches)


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
        if file[1] and not file[2].startswith(_PLUMBING):
            function = functions[field("function_name_id", place)].strip('"')
            return f"{file[2]}: {function.partition('.<locals>')[0]}"
        frame = str(int(field("parent_frame_id", frames[frame])) - 1)
    return "unknown"
