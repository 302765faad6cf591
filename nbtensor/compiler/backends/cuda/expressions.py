"""The elementwise ops in CUDA C++, each with NumPy's answers. Operands are names or literals."""

import math
from collections.abc import Sequence

from nbtensor.compiler.ir import CHECKS, Scalar
from nbtensor.graph.dtypes import DType, float32, float64
from nbtensor.ops.random import GOLDEN, MIX32, MIX64

BLOCK = 256  # threads

# float16 and complex numbers are only moved about, so any type of their size will do.
_TYPES = {
    "bool": "bool", "int8": "signed char", "int16": "short", "int32": "int", "int64": "long long",
    "uint8": "unsigned char", "uint16": "unsigned short", "uint32": "unsigned", "uint64": "u64",
    "float32": "float", "float64": "double",
    "float16": "unsigned short", "complex64": "u64", "complex128": "Wide",
}  # fmt: skip


def _mixer(name: str, kind: str, rounds: tuple[tuple[int, int], ...], suffix: str) -> str:
    steps = "".join(
        f"  x = (x ^ x >> {shift}) * {factor:#x}{suffix};\n" for shift, factor in rounds
    )
    return f"__device__ inline {kind} {name}({kind} x) {{\n{steps}  return x;\n}}"


# NVRTC needs no header for any of this.
PRELUDE = f"""\
typedef unsigned long long u64;
struct Wide {{ u64 low, high; }};
template <int N> struct Table {{ long long n[N]; }};
__shared__ u64 partial[{BLOCK}];
__device__ inline int quotient(int x, long long divisor) {{
  return (__umulhi(x, (unsigned)divisor) + x) >> (int)(divisor >> 32);
}}
{_mixer("mix64", "u64", MIX64, "ULL")}
{_mixer("mix32", "unsigned", MIX32, "U")}
__device__ inline unsigned word(unsigned low, unsigned high, unsigned position) {{
  return mix32(mix32(position + low) ^ high);
}}
template <class T> __device__ inline T floored(T a, T b, T rest) {{
  return (a - rest) / b - T(rest != 0 && (rest < 0) != (b < 0));
}}
template <class T> __device__ inline T wrapped(T rest, T b) {{
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}}
__device__ inline long long inside(long long index, long long size) {{
  index += index < 0 ? size : 0;
  return (u64)index < (u64)size ? index : 0;
}}"""

_SAME = (
    "ceil copysign cos cosh erf exp expm1 floor hypot log log10 log1p log2 nextafter sin sinh sqrt "
    "tan tanh trunc"
)
_LIBRARY = {
    **{name: name for name in _SAME.split()},
    **{f"arc{name}": f"a{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh", "tan2")},
    "power": "pow",
    "abs": "fabs",
}
_COMPARISONS = {
    "equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<=", "greater": ">",
    "greater_equal": ">=",
}  # fmt: skip

# By name and then by kinds of dtype. {f} ends the name of a float32 function. {u} is an unsigned
# type at least as wide as the operands: signed overflow is undefined in C++, and NumPy wraps.
_RULES: dict[str, dict[str, str]] = {
    "add": {"b": "{0} || {1}", "ui": "({u}){0} + ({u}){1}", "f": "{0} + {1}"},
    "subtract": {"ui": "({u}){0} - ({u}){1}", "f": "{0} - {1}"},
    "multiply": {"b": "{0} && {1}", "ui": "({u}){0} * ({u}){1}", "f": "{0} * {1}"},
    "divide": {"f": "{0} / {1}"},
    "negative": {"ui": "0 - ({u}){0}", "f": "-{0}"},
    "floor_divide": {
        "u": "{1} == 0 ? 0 : {0} / {1}",
        "i": "{1} == 0 ? 0 : {1} == -1 ? 0 - ({u}){0} : floored<{t}>({0}, {1}, {0} % {1})",
        "f": "{1} == 0 || fabs{f}({0}) == {inf} || fabs{f}({1}) == {inf} ? {0} / {1} : "
        "copysign{f}(rint{f}(floored({0}, {1}, fmod{f}({0}, {1}))), {0} / {1})",
    },
    "remainder": {
        "u": "{1} == 0 ? 0 : {0} % {1}",
        "i": "{1} == 0 || {1} == -1 ? 0 : wrapped<{t}>({0} % {1}, {1})",
        "f": "copysign{f}(wrapped(fmod{f}({0}, {1}), {1}), {1})",
    },
    "maximum": {"bui": "{0} < {1} ? {1} : {0}", "f": "{0} < {1} || {1} != {1} ? {1} : {0}"},
    "minimum": {"bui": "{0} > {1} ? {1} : {0}", "f": "{0} > {1} || {1} != {1} ? {1} : {0}"},
    "abs": {"bu": "{0}", "i": "{0} < 0 ? 0 - ({u}){0} : ({u}){0}"},
    "sign": {"u": "{0} != 0", "if": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0} == 0 ? 0 : {0}"},
    **{name: {"buif": f"{{0}} {sign} {{1}}"} for name, sign in _COMPARISONS.items()},
    "isnan": {"bui": "false", "f": "{0} != {0}"},
    "isinf": {"bui": "false", "f": "fabs{f}({0}) == {inf}"},
    "isfinite": {"bui": "true", "f": "fabs{f}({0}) < {inf}"},
    "bitwise_and": {"bui": "{0} & {1}"},
    "bitwise_or": {"bui": "{0} | {1}"},
    "bitwise_xor": {"bui": "{0} ^ {1}"},
    "invert": {"b": "!{0}", "ui": "~{0}"},
    "where": {"buif": "{0} ? {1} : {2}"},
    "astype": {"buif": "{0}"},
    "random_key": {"u": f"mix64(mix64({{0}} + {GOLDEN:#x}ULL) + {{1}} * {GOLDEN:#x}ULL)"},
    "high_half": {"u": "{0} >> 32"},
}


def c_type(dtype: DType) -> str:
    return _TYPES[dtype.name]


def literal(number: Scalar) -> str:
    """For a number that does not depend on the program, such as infinity."""
    bits = int.from_bytes(number.bits, "little")
    return from_bits(number.dtype, f"(long long){bits:#x}ULL")


def from_bits(dtype: DType, *words: str) -> str:
    """The value that has the bits of these int64. Only complex128 takes two."""
    if dtype.itemsize == 16:
        return f"Wide{{(u64){words[0]}, (u64){words[1]}}}"
    if dtype == float32:
        return f"__uint_as_float((unsigned){words[0]})"
    if dtype == float64:
        return f"__longlong_as_double({words[0]})"
    return f"(({c_type(dtype)}){words[0]})"


def divisor(size: int) -> int:
    """What `quotient` takes to divide by `size` (Granlund and Montgomery): a factor and a shift."""
    shift = (size - 1).bit_length()
    return shift << 32 | 2**32 * (2**shift - size) // size + 1


def _rule(name: str, dtype: DType) -> str | None:
    for kinds, rule in _RULES.get(name, {}).items():
        if dtype.kind in kinds:
            return rule
    return None


def has_op(name: str, dtype: DType) -> bool:
    """Whether there is an expression for this elementwise op on operands of this dtype."""
    return name in CHECKS or (name in _LIBRARY and dtype.kind == "f") or bool(_rule(name, dtype))


def expression(name: str, operands: Sequence[str], takes: DType, gives: DType) -> str:
    """`takes` is the dtype of the last operand."""
    if name == "copy":
        return operands[0]
    suffix = "f" if takes == float32 else ""
    if name == "uniform":
        text = _uniform(*operands, dtype=gives)
    elif rule := _rule(name, takes):
        unsigned = "u64" if takes.itemsize == 8 else "unsigned"
        infinity = literal(Scalar.of(math.inf, takes)) if takes.kind == "f" else ""
        text = rule.format(*operands, f=suffix, u=unsigned, t=c_type(takes), inf=infinity)
    else:
        text = f"{_LIBRARY[name]}{suffix}({', '.join(operands)})"
    return f"({c_type(gives)})({text})"


def _uniform(*operands: str, dtype: DType) -> str:
    low, high, position = operands
    leading = f"(float)(word({low}, {high}, {position}) >> 8) * {2.0**-24!r}f"
    if dtype == float32:
        return leading
    return f"(double)({leading}) + (double)(word(~{low}, ~{high}, {position}) >> 3) * {2.0**-53!r}"


def check(name: str, x: str, dtype: DType, size: str) -> tuple[str, str]:
    """The condition that `x` is in order, and its value if it is."""
    if dtype.kind == "f":
        valid = f"{x} >= 0 && {x} < (double){size} && {x} == floor((double){x})"
    elif dtype.kind == "i":
        valid = f"{x} >= {'-' + size if name == 'in_range' else 0} && {x} < {size}"
    else:
        valid = f"(u64){x} < (u64){size}"
    return valid, f"inside((long long){x}, {size})"
