"""PTX as C, so that the host runs what NVRTC really made of a kernel, with CUDA's own math library inlined.

An instruction that is not known here raises NotImplementedError. Approximate ones are computed exactly.
"""

import re
from math import prod
from typing import NamedTuple

TYPE = r"[subf](?:8|16|32|64)|pred"
VARIABLE = re.compile(
    rf"\.(shared|local|param|global|const)\s+(?:\.align \d+\s+)?\.({TYPE})\s+"
    r"(?:\.ptr\s*(?:\.\w+\s*)?\.align \d+\s+)?([\w$]+)(?:\[(\d*)\])?\s*(?:=\s*(.*))?",
    re.DOTALL,
)
HEADING = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?([^{;]*)([{;])")
STATEMENT = re.compile(r"\s*([{}]|[\w$]+:(?!:)|[^;]*;)")
OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|\[[^\]]*\]|[^,\s]+")

RELATIONS = dict(
    zip("eq ne lt le gt ge lo ls hi hs".split(), "== != < <= > >= < <= > >=".split(), strict=True)  # noqa: SIM905
)
LOGIC = {"and": "&", "or": "|", "xor": "^"}
ROUNDINGS = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
# In these, {0} to {3} are the operands, {n} their bits, {t} their type and {f} the suffix of a math function.
FLOAT_FORMULAS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "rcp": "1 / {0}",
    "rsqrt": "1 / __builtin_sqrt({0})",
    "copysign": "__builtin_copysign{f}({1}, {0})",
    "fma": "__builtin_fma{f}({0}, {1}, {2})",
    "min": "__builtin_fmin{f}({0}, {1})",
    "max": "__builtin_fmax{f}({0}, {1})",
    "abs": "__builtin_fabs{f}({0})",
    "ex2": "__builtin_exp2{f}({0})",
    "lg2": "__builtin_log2{f}({0})",
    **{name: f"__builtin_{name}{{f}}({{0}})" for name in ("sqrt", "sin", "cos", "tanh")},
}
INTEGER_FORMULAS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in LOGIC.items()},
    "not": "~{0}",
    "neg": "-{0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "div": "{1} ? {0} / {1} : -1",
    "rem": "{1} ? {0} % {1} : -1",
    "shl": "(u32){1} < {n} ? {0} << {1} : 0",
    "shr": "(u32){1} < {n} ? {0} >> {1} : -({0} < 0)",
    "bfe": "({t})({0} << ({n} - {1} - {2})) >> ({n} - {2})",
    "bfi": "{1} ^ (({1} ^ {0} << {2}) & (((u128)1 << {3}) - 1) << {2})",
    "prmt": "permuted({0}, {1}, {2})",
    "popc": "__builtin_popcountll({0})",
    "clz": "{0} ? __builtin_clzll({0}) + {n} - 64 : {n}",
}
ATOMIC_FORMULAS = INTEGER_FORMULAS | {"add": "{0} + {1}", "exch": "{1}", "cas": "{0} == {1} ? {2} : {0}"}
ATOMIC_FORMULAS["inc"] = "{0} >= {1} ? 0 : {0} + 1"
TESTS = {"finite": "isfinite", "infinite": "isinf", "notanumber": "isnan"}


class Entry(NamedTuple):
    """What a launch of a kernel must know."""

    parameter_bytes: list[int]
    most_threads: int


def entries(ptx):
    found = {}
    for kind, _, name, parameters, attributes, _ in HEADING.findall(_bare(ptx)):
        if kind == "entry":
            bound = re.search(r"\.maxntid ([\d, ]+)", attributes)
            sizes = [_bytes(VARIABLE.search(text)) for text in _listed(parameters)]
            found[name] = Entry(sizes, prod(map(int, _listed(bound[1]))) if bound else 1024)
    return found


def translated(ptx):
    """A C function of each kernel's name, which takes the addresses of its arguments and runs one thread."""
    return _Module(_bare(ptx)).source


def _bare(ptx):
    return re.sub(
        r"//.*|^\s*\.(version|target|address_size|file|loc|pragma)\b.*", "", ptx, flags=re.MULTILINE
    )


def _listed(text):
    return [part.strip() for part in text.strip("{}() \n").split(",") if part.strip()]


def _bits(kind):
    return 8 if kind == "pred" else int(kind[1:])


def _bytes(variable):
    return _bits(variable[2]) // 8 * int(variable[4] or 1)


def _c_name(name):
    return re.sub(r"[%$]", "_", name)


class _Module:
    def __init__(self, ptx):
        self._types, self._shared_bytes, self._barriers = {}, [], 0
        lines, place = [], 0
        while heading := HEADING.search(ptx, place):
            outside = map(VARIABLE.search, ptx[place : heading.start()].split(";"))
            lines += [self._variable(variable) for variable in outside if variable]
            lines.append(self._heading(*heading.groups("")))
            place, depth = heading.end(), heading[6] == "{"
            while depth:
                statement = STATEMENT.match(ptx, place)
                place, depth = statement.end(), depth + (statement[1] == "{") - (statement[1] == "}")
                lines.append(self._statement(" ".join(statement[1].rstrip(";").split())))
        lines += [
            'extern char __start_tables[] __attribute__((weak, visibility("hidden")));',
            'extern char __stop_tables[] __attribute__((weak, visibility("hidden")));',
            "struct { char *tables[2]; int barriers, shared_bytes[64]; } module = ",
            f"{{{{__start_tables, __stop_tables}}, {self._barriers}, {{{', '.join(self._shared_bytes)}}}}};",
        ]
        self.source = "\n".join(lines)

    # Declarations

    def _heading(self, kind, result, name, parameters, _, end):
        names = [_c_name(VARIABLE.search(text)[3]) for text in _listed(result) + _listed(parameters)]
        if kind == "entry":
            taken = "".join(f"void* {name} = arguments[{place}];" for place, name in enumerate(names))
            return f"void {name}(void** arguments) {{ u8 carry = 0; {taken}"
        heading = f"static void {_c_name(name)}({', '.join(f'void* {name}' for name in names)})"
        if name == "__assertfail":
            return f'{heading} {{ fail("an assertion failed"); }}'
        return f"{heading} {{ u8 carry = 0;" if end == "{" else f"{heading};"

    def _variable(self, variable):
        space, kind, name, count, values = variable.groups()
        if space == "shared":  # one with no size gets that of the launch
            self._shared_bytes.append(str(_bytes(variable)) if count != "" else "-1")
            return f"enum {{ {_c_name(name)} = {len(self._shared_bytes) - 1} * SLOT }};"
        array = f"{kind} {_c_name(name)}[{count or 1}] __attribute__((aligned(16)))"
        if space in ("local", "param"):
            return f"{array};"
        values = [re.sub(r"generic\((.*)\)", r"\1", value) for value in _listed(values or "0")]
        listed = ", ".join(self._read(value, kind) for value in values)
        return f'static {array} __attribute__((section("tables"))) = {{{listed}}};'

    def _registers(self, text):
        kind, listed = re.fullmatch(r"\.reg ?\.(\w+) (.*)", text).groups()
        kind, names = {"f16x2": "b32", "f16": "b16"}.get(kind, kind), []
        for stem, _, count in (part.rstrip(">").partition("<") for part in _listed(listed)):
            names += [f"{stem}{number}" for number in range(int(count))] if count else [stem]
        self._types |= dict.fromkeys(names, kind)
        return f"{kind} {', '.join(map(_c_name, names))};"

    def _statement(self, text):
        if text in ("", "{", "}"):
            return text
        if text.endswith(":"):
            return f"{_c_name(text)};"
        if text.startswith("."):
            return self._registers(text) if text.startswith(".reg") else self._variable(VARIABLE.search(text))
        head, _, rest = text.partition(" ")
        if head.startswith("@"):
            return f"if ({self._read(head[1:], 'pred')}) {{ {self._statement(rest)} }}"
        name, *modes = head.split(".")
        kind = next((mode for mode in reversed(modes) if re.fullmatch(TYPE, mode)), "b32")
        translate = getattr(self, f"_do_{name}", self._float if kind[0] == "f" else self._integer)
        try:
            return translate(name, modes, kind, *OPERAND.findall(rest))
        except (KeyError, TypeError) as error:
            raise NotImplementedError(f"the stand-in does not know the instruction `{text}`") from error

    # Operands

    def _read(self, operand, kind):
        """C for an operand's bits as a value of that type."""
        if operand.startswith("!"):
            return f"!{self._read(operand[1:], kind)}"
        if operand in self._types:
            return _reinterpreted(_c_name(operand), self._types[operand], kind)
        if re.fullmatch(r"0[fFdD][0-9A-Fa-f]{8,16}", operand):
            return _reinterpreted(f"0x{operand[2:]}ULL", "u64", kind)
        if re.fullmatch(r"-?\d\w*", operand):
            return _reinterpreted(f"{operand.rstrip('U')}ULL", "u64", kind)
        if re.fullmatch(r"%(n?tid|n?ctaid)\.[xyz]|%laneid", operand):
            return f"({kind}){operand[1:]}"
        return "32" if operand == "WARP_SZ" else f"({kind})(u64){_c_name(operand)}"

    def _write(self, register, kind, value):
        if register == "_":
            return ""
        value = f"!!({value})" if kind == "pred" else f"({kind})({value})"
        return f"{_c_name(register)} = {_reinterpreted(value, kind, self._types[register])};"

    def _address(self, operand, modes, size, check):
        base, _, offset = operand[1:-1].partition("+")
        address = f"{self._read(base.strip(), 'u64')} + ({offset or 0}LL)"
        if {"param", "local", "const"} & {*modes}:
            return f"(void*)({address})"
        if "shared" in modes:
            address = f"(u64)shared_memory + (u32)({address})"
        return f"checked_{check}({address}, {size})"

    # Control

    def _do_bra(self, name, modes, kind, label):
        return f"goto {_c_name(label)};"

    def _do_ret(self, name, modes, kind):
        return "return;"

    def _do_trap(self, name, modes, kind):
        return 'fail("trap");'

    def _do_call(self, name, modes, kind, *operands):
        (function,) = (x for x in operands if not x.startswith("("))
        arguments = [_c_name(each) for x in operands if x.startswith("(") for each in _listed(x)]
        return f"{_c_name(function)}({', '.join(arguments)});"

    def _do_bar(self, name, modes, kind, _):
        self._barriers += 1
        return "exchange(0, 0);" if "warp" in modes else f"barrier({self._barriers});"

    _do_barrier = _do_bar

    def _do_membar(self, name, modes, kind):
        return "" if "cta" in modes else "fence();"

    _do_fence = _do_membar

    def _do_shfl(self, name, modes, kind, results, value, distance, bounds, _):
        self._barriers += 1
        result, _, is_valid = results.partition("|")
        value, distance, bounds = (self._read(x, "s32") for x in (value, distance, bounds))
        lane = {
            "up": "own - step",
            "down": "own + step",
            "bfly": "own ^ step",
            "idx": "own & group | step & ~group",
        }
        return f"""{{ int own = laneid, step = {distance} & 31, group = {bounds} >> 8 & 31, lane = {lane[modes[1]]};
            int is_valid = lane {">=" if "up" in modes else "<="} (own & group | {bounds} & 31 & ~group);
            {self._write(result, "b32", f"exchange({value}, is_valid ? lane : own)")}
            {self._write(is_valid or "_", "pred", "is_valid")} }}"""

    # Memory and moves

    def _do_ld(self, name, modes, kind, results, place):
        results, check = _listed(results), "constant_load" if "nc" in modes else "load"
        lines = "".join(self._write(result, kind, f"at[{k}]") for k, result in enumerate(results))
        return f"{{ {kind}* at = {self._address(place, modes, len(results) * _bits(kind) // 8, check)}; {lines} }}"

    def _do_st(self, name, modes, kind, place, values):
        values = _listed(values)
        lines = "".join(f"at[{k}] = {self._read(value, kind)};" for k, value in enumerate(values))
        return f"{{ {kind}* at = {self._address(place, modes, len(values) * _bits(kind) // 8, 'store')}; {lines} }}"

    def _do_atom(self, name, modes, kind, result, place, *values):
        (formula,) = (ATOMIC_FORMULAS[mode] for mode in modes if mode in ATOMIC_FORMULAS)
        new = formula.format("old", *(self._read(value, kind) for value in values))
        address = self._address(place, modes, _bits(kind) // 8, "atomic")
        return f"{{ {kind} *at = {address}, old = *at; *at = {new}; {self._write(result, kind, 'old')} }}"

    def _do_red(self, name, modes, kind, *operands):
        return self._do_atom(name, modes, kind, "_", *operands)

    def _do_mov(self, name, modes, kind, result, value):
        results, values = _listed(result), _listed(value)
        bits = _bits(kind) // max(len(results), len(values))
        if len(values) > 1:
            pieces = (f"({kind}){self._read(x, f'b{bits}')} << {k * bits}" for k, x in enumerate(values))
            return self._write(result, kind, " | ".join(pieces))
        whole = self._read(values[0], kind)
        if len(results) > 1:
            return "".join(
                self._write(x, f"b{bits}", f"{whole} >> {k * bits}") for k, x in enumerate(results)
            )
        return self._write(results[0], kind, whole)

    def _do_cvta(self, name, modes, kind, result, address):
        shift = f" {'-' if 'to' in modes else '+'} (u64)shared_memory" if "shared" in modes else ""
        return self._write(result, kind, self._read(address, kind) + shift)

    def _do_cvt(self, name, modes, kind, result, value):
        wanted, value = modes[-2], self._read(value, kind)
        for mode in {*modes} & {*ROUNDINGS}:
            value = f"__builtin_{ROUNDINGS[mode]}({value})"
        if kind[0] == "f" and wanted[0] != "f":
            half = f"((s128)1 << {_bits(wanted) - 1})"
            limits = f"-{half}, {half} - 1" if wanted[0] == "s" else f"0, 2 * {half} - 1"
            return self._write(result, wanted, f"clamped({value}, {limits})")
        return self._write(result, wanted, _finished(value, modes, wanted))

    # Comparisons

    def _do_setp(self, name, modes, kind, result, a, b, other=None):
        relation, a, b = modes[0], self._read(a, kind), self._read(b, kind)
        if kind[0] != "f":
            truth = f"{a} {RELATIONS[relation]} {b}"
        elif relation in ("nan", "num"):
            truth = f"__builtin_isunordered({a}, {b}) == {int(relation == 'nan')}"
        else:  # a name that ends in "u" is true of NaN, and the others are false
            is_nan = f"__builtin_isunordered({a}, {b})"
            truth = f"{is_nan} ? {int(relation.endswith('u'))} : {a} {RELATIONS[relation[:2]]} {b}"
        if other:
            truth = f"({truth}) {LOGIC[modes[1]]} {self._read(other, 'pred')}"
        if name == "setp":
            return self._write(result, "pred", truth)
        return self._write(result, modes[-2], truth if modes[-2][0] == "f" else f"-({truth})")

    _do_set = _do_setp

    def _do_testp(self, name, modes, kind, result, value):
        return self._write(result, "pred", f"__builtin_{TESTS[modes[0]]}({self._read(value, kind)})")

    def _do_selp(self, name, modes, kind, result, a, b, choice):
        return self._write(
            result, kind, f"{self._read(choice, 'pred')} ? {self._read(a, kind)} : {self._read(b, kind)}"
        )

    # Arithmetic

    def _do_shf(self, name, modes, kind, result, *operands):
        low, high, count = (self._read(x, "u32") for x in operands)
        both = f"((u64){high} << 32 | {low})"
        count = f"({count} & 31)" if "wrap" in modes else f"({count} < 32 ? {count} : 32)"
        return self._write(result, kind, f"{both} << {count} >> 32" if "l" in modes else f"{both} >> {count}")

    def _float(self, name, modes, kind, result, *operands):
        is_widened = kind == "f16" or {"rz", "rm", "rp"} & {*modes}
        values = [f"(f64){self._read(x, kind)}" if is_widened else self._read(x, kind) for x in operands]
        value = FLOAT_FORMULAS[name].format(*values, f="f" if kind == "f32" and not is_widened else "")
        return self._write(result, kind, _finished(value, modes, kind))

    def _integer(self, name, modes, kind, result, *operands):
        values, bits = [self._read(x, kind) for x in operands], _bits(kind)
        if kind == "pred" and name == "not":
            return self._write(result, kind, f"!{values[0]}")
        if name.removesuffix("c") not in ("add", "sub", "mul", "mad"):
            return self._write(result, kind, INTEGER_FORMULAS[name].format(*values, n=bits, t=kind))
        if name.startswith("m"):
            double = f"{kind[0]}{2 * bits}"
            product = f"({double}){values[0]} * {values[1]}" + (f" >> {bits}" if "hi" in modes else "")
            kind = double if "wide" in modes else kind
            values = [f"({kind})({product})", *(self._read(x, kind) for x in operands[2:])]
        sign = " - " if name.startswith("sub") else " + "
        if not (name.endswith("c") or "cc" in modes):
            return self._write(result, kind, sign.join(values))
        total = sign.join([f"(u128)(u{bits}){x}" for x in values] + (["carry"] if name.endswith("c") else []))
        carry = f"carry = total >> {bits} & 1;" if "cc" in modes else ""
        return f"{{ u128 total = {total}; {carry} {self._write(result, kind, 'total')} }}"


def _reinterpreted(value, kind, wanted):
    if kind == wanted:
        return value
    if kind[0] == "f":
        value = f"BITCAST({kind}, u{_bits(kind)}, {value})"
    return f"BITCAST(u{_bits(wanted)}, {wanted}, {value})" if wanted[0] == "f" else f"({wanted}){value}"


def _finished(value, modes, kind):
    """A float with the instruction's rounding and saturation."""
    for mode in {"rz", "rm", "rp"} & {*modes} if kind == "f32" else ():
        value = f"rounded({value}, '{mode[1]}')"
    return f"__builtin_fmin(__builtin_fmax({value}, 0), 1)" if "sat" in modes and kind[0] == "f" else value
