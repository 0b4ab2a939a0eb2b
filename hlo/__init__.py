"""XLA's HLO as text: a typed IR, a parser, a printer, and the folders that XLA dumps."""

from hlo import attributes, opcodes
from hlo.attributes import (
    WindowDim,
    backend_config,
    convolution_labels,
    ints,
    padding,
    replica_groups,
    slices,
    string,
    window,
)
from hlo.dump import Dump, Stage, find_dumps, open_dump, read_text
from hlo.errors import DumpError, HloError, ParseError
from hlo.ir import Computation, Instruction, Module, Operation
from hlo.parser import Parser, parse
from hlo.printer import instruction_lines, instruction_text, to_text
from hlo.shapes import Shape, array_type, parse_shape
from hlo.source import Frame, Source
from hlo.walking import leaves, shaped_like, split_operand

__all__ = [
    "Computation",
    "Dump",
    "DumpError",
    "Frame",
    "HloError",
    "Instruction",
    "Module",
    "Operation",
    "ParseError",
    "Parser",
    "Shape",
    "Source",
    "Stage",
    "WindowDim",
    "array_type",
    "attributes",
    "backend_config",
    "convolution_labels",
    "find_dumps",
    "instruction_lines",
    "instruction_text",
    "ints",
    "leaves",
    "opcodes",
    "open_dump",
    "padding",
    "parse",
    "parse_shape",
    "read_text",
    "replica_groups",
    "shaped_like",
    "slices",
    "split_operand",
    "string",
    "to_text",
    "window",
]
