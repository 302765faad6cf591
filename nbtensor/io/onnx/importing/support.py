"""Which ops can be imported, and the functions that stand for those that have no rule."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, TypeAlias

from onnx import FunctionProto, ModelProto, NodeProto, TypeProto, defs, helper
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError

from nbtensor.core.tensor import Tensor
from nbtensor.io.files import FileError
from nbtensor.io.onnx.importing import (  # noqa: F401 (they fill the table)
    control,
    elementwise,
    indexing,
    normalisation,
    quantisation,
    random,
    recurrence,
    reductions,
    resampling,
    shapes,
    tables,
    windows,
)
from nbtensor.io.onnx.importing.protos import domain_of, opsets_of, with_inner
from nbtensor.io.onnx.importing.rules import RULES

Key: TypeAlias = tuple[str, str, str]  # a function's domain, name and overload

OLDEST_OPSET = 7
MOST_NODES = 200_000  # with every function and loop written out
# ONNX defines these as functions, but of ops that we lack, or of a sequence that is fed.
_BEYOND = {"SequenceMap"}


def key_of(node: NodeProto) -> Key:
    return domain_of(node), node.op_type, node.overload


def name_of(node: NodeProto) -> str:
    """As in the table of rules: with its domain in front, unless that is ONNX's own."""
    return ".".join(filter(None, key_of(node)[:2]))


def local_functions(model: ModelProto) -> dict[Key, FunctionProto]:
    return {(domain_of(f), f.name, f.overload): f for f in model.functions}


@cache
def supported_ops() -> frozenset[str]:
    """The ops of ONNX's own domain that have a rule, or that ONNX defines in other ops."""
    schemas: list[Any] = [schema for schema in defs.get_all_schemas() if not schema.domain]
    defined = {s.name for s in schemas if s.has_function or s.has_context_dependent_function}
    return frozenset({name for name in RULES if "." not in name} | defined - _BEYOND)


def check(model: ModelProto) -> None:
    """Refuse a model with ops that we lack, or with functions that cannot be written out."""
    functions = local_functions(model)
    bodies = {key: list(with_inner(function.node)) for key, function in functions.items()}
    main = list(with_inner(model.graph.node))
    sizes = _written_out(main, bodies)
    nodes = [node for body in (main, *(bodies[key] for key in sizes)) for node in body]
    lacking = Counter(
        name_of(node)[:100]
        for node in nodes
        if key_of(node) not in functions
        and name_of(node) not in (RULES if domain_of(node) else supported_ops())
    )
    if lacking:
        listed = [name + f" ({n} nodes)" * (n > 1) for name, n in sorted(lacking.items())]
        raise FileError(
            f"The model has ops that nbtensor cannot import: {', '.join(listed)}. Export it "
            "without them, or run it with ONNX Runtime."
        )
    if (total := sum(sizes.get(key_of(node), 1) for node in main)) > MOST_NODES:
        raise FileError(
            f"With its functions written out, the model has at least {total:,} nodes. The limit "
            f"is {MOST_NODES:,}."
        )
    newest = defs.onnx_opset_version()
    if (opset := opsets_of(model).get("", newest)) > newest:
        raise FileError(
            f"The model has opset {opset}, and the package onnx knows up to {newest}. Update it."
        )


def _written_out(main: list[NodeProto], bodies: Mapping[Key, list[NodeProto]]) -> dict[Key, int]:
    """For each function that is called, how many nodes it comes to."""

    def calls(nodes: Iterable[NodeProto]) -> Any:
        return (key for key in map(key_of, nodes) if key in bodies)

    sizes: dict[Key, int] = {}
    path: dict[Key, Any] = {}  # the functions that are open, with the calls that are left in each
    outermost = calls(main)
    while (key := next(path[next(reversed(path))] if path else outermost, None)) or path:
        if key is None:
            done, _ = path.popitem()
            total = 1 + sum(sizes.get(key_of(node), 1) for node in bodies[done])
            sizes[done] = min(total, MOST_NODES + 1)
        elif key in path:
            raise FileError(f"The function {key[1]!r} calls itself, directly or through others.")
        elif key not in sizes:
            path[key] = calls(bodies[key])
    return sizes


def standard_function(schema: Any, node: NodeProto, inputs: list[Any], opset: int) -> FunctionProto:
    """ONNX's own definition of an op, for these attributes and inputs."""
    fitted = schema.has_context_dependent_function
    versions = (
        schema.context_dependent_function_opset_versions
        if fitted
        else schema.function_opset_versions
    )
    if not versions:
        raise ValueError(f"ONNX does not define its form of opset {opset} in other ops")
    version = max((v for v in versions if v <= opset), default=min(versions))
    if fitted:
        types = [_type_of(x).SerializeToString() for x in inputs]
        try:
            body = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), types
            )
        except (InferenceError, ValidationError, defs.SchemaError) as fault:
            raise ValueError(str(fault)) from None
    else:
        body = schema.get_function_with_opset_version(version)
    if not body:
        raise ValueError("ONNX does not define it for these inputs and attributes")
    function = FunctionProto.FromString(body)
    function.attribute_proto.extend(
        attribute.default_value
        for attribute in schema.attributes.values()
        if attribute.default_value.type
    )
    return function


def _type_of(x: Any) -> TypeProto:
    if not isinstance(x, Tensor):
        return TypeProto()
    shape = [size if isinstance(size, int) else str(size) for size in x.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), shape)
