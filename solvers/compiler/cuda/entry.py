"""The source of one launch: its functions, and the kernel that deals the blocks out among them."""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from textwrap import indent
from typing import NamedTuple

from .source import C_TYPES, Function, indented

_PRELUDE = files(__package__).joinpath("prelude.cuh").read_text("utf-8")


class Part(NamedTuple):
    """A function in a launch. The kernel takes its number of blocks, and then its arguments or their table."""

    function: Function
    is_tabled: bool


def entry_name(parts: Sequence[Part]) -> str:
    return "_".join(["nettk", *dict.fromkeys(part.function.kind for part in parts)])


@cache
def source_of(parts: tuple[Part, ...], heads: int, is_roomy: bool) -> str:
    """The first `heads` parts have blocks of their own. The block that finishes last runs the rest in turn.

    Unless a launch `is_roomy`, the assembler may spill registers so that more blocks run at once.
    """
    threads, has_tail = max(part.function.threads for part in parts), heads < len(parts)
    parameters, lines = [], ["long long block = blockIdx.x;"]
    for number, part in enumerate(parts):
        name, packed = f"f{number}", threads // part.function.threads
        declarations, call = _call(name, part, packed, is_alone=len(parts) == 1)
        parameters.append(", ".join([f"unsigned {name}_blocks", *declarations]))
        blocks = f"({name}_blocks + {packed - 1}) / {packed}" if packed > 1 else f"{name}_blocks"
        if number == heads:
            lines.append("if (!is_last_to_finish(finished)) return;")
        if number < heads:
            lines += [f"if (block >= 0 && block < {blocks}) {{", *indented(call), "}", f"block -= {blocks};"]
        else:
            loop = f"for (block = 0; block < {blocks}; block++) {{"
            lines += ["#pragma unroll 1", loop, *indented(call), "  __syncthreads();", "}"]
    bounds = f"{threads}, 1" if is_roomy else threads
    listed = ",\n    ".join([*parameters, "unsigned* finished"] if has_tail else parameters)
    heading = f'extern "C" __global__ void __launch_bounds__({bounds}) {entry_name(parts)}(\n    {listed}) {{'
    definitions = (_definition(f"f{number}", part) for number, part in enumerate(parts))
    return "\n".join([_PRELUDE, *definitions, heading, *indented(lines), "}\n"])


def _definition(name: str, part: Part) -> str:
    function = part.function
    declarations = ", ".join(x.declaration() for x in function.parameters)
    fields = "".join(f"  {x.declaration(restrict=False)};\n" for x in function.parameters)
    job = f"struct Job {{\n  long long first_block;\n{fields}}};\n" if part.is_tabled else ""
    return f"""namespace {name} {{
using Index = {C_TYPES[function.index_type]};
constexpr int THREADS = {function.threads};
{job}
static __device__ __forceinline__ void work(const Index block, const int thread, {declarations}) {{
{indent(function.body, "  ")}
}}
}}
"""


def _call(name: str, part: Part, packed: int, is_alone: bool) -> tuple[list[str], list[str]]:
    """The kernel's parameters for a part, and the lines that do one block, into which `packed` of its own go."""
    parameters, threads = part.function.parameters, part.function.threads
    own, thread = ("own", f"threadIdx.x % {threads}") if packed > 1 else ("block", "threadIdx.x")
    if part.is_tabled:
        declarations = [
            f"const {name}::Job* __restrict__ {name}_jobs",
            f"const int* __restrict__ {name}_owners",
        ]
        lines = [
            f"const {name}::Job& job = {name}_jobs[{name}_owners[{own}]];",
            f"{name}::work({own} - job.first_block, {thread}, {', '.join(f'job.{x.name}' for x in parameters)});",
        ]
    else:
        renamed = [x._replace(name=f"{name}_{x.name}") for x in parameters]
        declarations = [x.declaration(restrict=is_alone) for x in renamed]
        lines = [f"{name}::work({own}, {thread}, {', '.join(x.name for x in renamed)});"]
    if packed > 1:
        claim = f"const long long own = block * {packed} + threadIdx.x / {threads};"
        lines = [claim, f"if (own < {name}_blocks) {{", *indented(lines), "}"]
    return declarations, lines
