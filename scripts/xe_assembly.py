"""Reads the loops of Xe assembly, as Intel's compiler writes it."""

import re
from dataclasses import dataclass

_INSTRUCTION = re.compile(r"\s*(?:\([^)]*\)\s*)?([a-z][\w.]*)\s*(?:\((\d+)\|M\d+\))?")
_LOAD = re.compile(r"load\.ugm\.d(\d+)\w*?(?:x(\d+))?(t?)\.")


@dataclass(frozen=True)
class Instruction:
    opcode: str
    lanes: int
    is_prefetch: bool = False

    @property
    def is_dpas(self):
        return self.opcode.startswith("dpas")

    def cycles(self, engine_lanes):
        """As if nothing issued together, which integer, float and matrix instructions can."""
        if self.is_dpas:
            # dpas.8xN multiplies N rows.
            return 2 * int(self.opcode.rpartition("x")[2])
        is_message = self.opcode.startswith(("load", "store", "send"))
        return 1 if is_message else -(-self.lanes // engine_lanes)

    @property
    def loaded_bytes(self):
        """From global memory."""
        load = _LOAD.match(self.opcode)
        return (
            int(load[1]) // 8 * int(load[2] or 1) * self.lanes
            if load and not self.is_prefetch
            else 0
        )


def innermost_loops(assembly):
    instructions, labels, spans = [], {}, []
    for line in assembly.splitlines():
        code = line.partition("//")[0].strip()
        if code.endswith(":"):
            labels[code[:-1]] = len(instructions)
        elif parsed := _INSTRUCTION.match(code):
            has_no_target = code[parsed.end() :].lstrip().startswith("null")
            instructions.append(Instruction(parsed[1], int(parsed[2] or 1), has_no_target))
            if parsed[1] in ("jmpi", "goto", "goto.b", "while"):
                behind = [labels[word] for word in code.split() if word in labels]
                spans += [(start, len(instructions)) for start in behind[:1]]
    for span in spans:
        if not any(span != other and span[0] <= other[0] < other[1] <= span[1] for other in spans):
            yield instructions[slice(*span)]
