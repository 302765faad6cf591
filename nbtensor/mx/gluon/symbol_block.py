"""Blocks to and from a `-symbol.json` file with its `.params`."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from nbtensor.core.nests import leaves_of, refilled
from nbtensor.io.files import PathLike, as_path
from nbtensor.mx.arrays import BaseArray, array_kind
from nbtensor.mx.base import FAULTS, require, translated
from nbtensor.mx.context import current_context
from nbtensor.mx.gluon.block import Described, HybridBlock
from nbtensor.mx.gluon.parameter import Contexts, plain_name, read_file
from nbtensor.mx.gluon.shape_inference import Unshaped
from nbtensor.mx.lifting import Traced, computed, to_arrays
from nbtensor.mx.nd.files import BadFile, save
from nbtensor.mx.operators.table import understood
from nbtensor.mx.symbols import engine, files, tracing
from nbtensor.mx.symbols.files import VARIABLE, Output, Row

_NORMS = ("BatchNorm", "BatchNorm_v1", "_contrib_SyncBatchNorm")
# What each of the old output layers predicts, which needs no labels.
_PREDICTIONS = {
    "SoftmaxOutput": "SoftmaxActivation",
    "Softmax": "SoftmaxActivation",
    "LinearRegressionOutput": "identity",
    "MAERegressionOutput": "identity",
    "LogisticRegressionOutput": "sigmoid",
}


class Operator(Described, HybridBlock):
    """One call in a symbol file. It is a block so that hooks, `probe` and the views see it."""

    def __init__(self, row: Row) -> None:
        super().__init__(prefix="")
        self._op, self._name, self._texts = row.op, row.name, row.settings
        self._settings = engine.settings_of(row.op, len(row.inputs), row.settings)
        self._count = engine.result_count(row.op, self._settings)

    def forward(self, *inputs: Any) -> Any:
        function: Any = engine.function_of(self._op)
        try:
            if inputs:
                return computed(self._name, function, *inputs, **self._settings)
            return to_arrays(function(**self._settings), array_kind(), current_context())
        except (*FAULTS, AttributeError, ZeroDivisionError) as fault:  # a setting of the wrong kind
            raise translated(fault, self._name) from None

    def extra_repr(self) -> str:
        return self._op


class SymbolBlock(HybridBlock):
    """A model from a `-symbol.json` file. Make one with `SymbolBlock.imports`.

    Its children are the file's operators, under the file's names for them.
    """

    def __init__(self, outputs: Any, inputs: Any, params: Any = None) -> None:
        if not isinstance(outputs, _Model):
            raise NotImplementedError(
                "A SymbolBlock cannot be made from mx.sym, which is left out. Open the model's "
                "files with gluon.SymbolBlock.imports. nbt.probe gives the inner results."
            )
        super().__init__(prefix="")
        self._model, self._inputs, self._params._prefix = outputs, tuple(inputs), ""
        for key, row in zip(outputs.keys, outputs.rows, strict=True):
            if row.op != VARIABLE:
                try:
                    self.register_child(Operator(row), key)
                except (TypeError, ValueError, KeyError) as fault:
                    raise BadFile(
                        f"{outputs.path} has a call of {row.op}, {row.name!r}, that cannot be "
                        f"followed: {fault}."
                    ) from None
        for place, part in (*outputs.heads, *(x for row in outputs.rows for x in row.inputs)):
            child: Any = self._children.get(outputs.keys[place])
            if part >= (1 if child is None else child._count):
                raise BadFile(
                    f"{outputs.path} is damaged: it reads result {part} of "
                    f"{outputs.rows[place].name!r}, which has no such result."
                )

    @staticmethod
    def imports(
        symbol_file: PathLike,
        input_names: str | Sequence[str],
        param_file: PathLike | None = None,
        ctx: Contexts = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
    ) -> SymbolBlock:
        """The model that `HybridBlock.export` or `save_checkpoint` wrote. Loading runs no code.

        Args:
            symbol_file: The `-symbol.json` file.
            input_names: The variables that are the block's arguments, usually ["data"].
            param_file: The `.params` file. Without one, call `initialize` or `load_parameters`.
            ctx: Where the parameters go.
            allow_missing: Pass over parameters that `param_file` lacks.
            ignore_extra: Pass over arrays that the model lacks.
        """
        path = as_path(symbol_file, "SymbolBlock.imports")
        rows, heads = files.read(path)
        names = [input_names] if isinstance(input_names, str) else list(input_names)
        arrays = {} if param_file is None else read_file(param_file)
        saved = {plain_name(name): x for name, x in arrays.items()}
        model = _Model(path, [_predicting(row, rows, {*names, *saved}) for row in rows], heads)
        variables = {row.name: row for row in model.rows if row.op == VARIABLE}
        if not names or len(set(names)) < len(names) or not set(names) <= variables.keys():
            free = [name for name in variables if name not in saved]
            raise ValueError(
                f"input_names is {names}, but must name variables of {path.name}, each once. "
                f"Those that have no saved values begin with {free[:8]}."
            )
        block, statistics = SymbolBlock(model, names), _statistics(model.rows)
        for name, row in variables.items():
            if name not in names:
                is_float = name not in saved or saved[name]._tensor.dtype.kind == "f"
                block.params.get(
                    name,
                    shape=None if name in saved else _stated_shape(row),
                    init=_usual_values(name),
                    allow_deferred_init=True,
                    differentiable=is_float and name not in statistics,
                )
        # As in MXNet, `save_parameters` leaves out the letters that all the names begin with.
        own = list(block.params)
        start = len(os.path.commonprefix(own)) if len(own) > 1 else 0  # noqa: RUF071
        block._reg_params = {name[start:]: param for name, param in block.params.items()}
        if param_file is not None:
            options = (allow_missing, ignore_extra, "", str(param_file), True, "saved")
            block.params.load_dict(arrays, ctx, *options)
        return block

    def hybrid_forward(self, F: Any, *args: Any, **weights: Any) -> Any:
        args = tuple(leaves_of(args))
        require(
            len(args) == len(self._inputs),
            f"The model takes the inputs {list(self._inputs)}, but got {len(args)}.",
        )
        given = {self._reg_params[key].name: x for key, x in weights.items()}
        given |= dict(zip(self._inputs, args, strict=True))
        model, values = self._model, dict[int, Any]()
        for place, (key, row) in enumerate(zip(model.keys, model.rows, strict=True)):
            inputs = [values[source][part] for source, part in row.inputs]
            if row.op == VARIABLE:
                out = given[row.name]
            elif isinstance(args[0], Traced):
                out = F.emit(row.op, inputs, row.settings, row.name)
            else:
                child: Any = self._children[key]
                inputs = _shaped(inputs, row, child._settings)
                out = child._forward_in_scope(key, inputs, {})
            values[place] = out if isinstance(out, list) else [out]
            for source in model.finished[place]:
                del values[source]
        results = [values[source][part] for source, part in model.heads]
        return results if len(results) > 1 else results[0]


class _Model:
    """The rows that the outputs need, and for each its path and the rows that it reads last."""

    def __init__(self, path: Path, rows: list[Row], heads: list[Output]) -> None:
        needed = {source for source, _ in heads}
        for place in reversed(range(len(rows))):
            needed.update(source for source, _ in (rows[place].inputs if place in needed else ()))
        new = {old: place for place, old in enumerate(sorted(needed))}

        def moved(outputs: Sequence[Output]) -> tuple[Output, ...]:
            return tuple((new[source], part) for source, part in outputs)

        self.path, self.heads = path, moved(heads)
        self.rows = [rows[old]._replace(inputs=moved(rows[old].inputs)) for old in new]
        ops = {row.op for row in self.rows} - {VARIABLE}
        if lacking := sorted(op for op in ops if engine.function_of(op) is None):
            raise BadFile(
                f"{path} has operators that nbtensor.mx lacks: {', '.join(lacking[:30])}. Export "
                "the model without them, where MXNet runs."
            )
        self.keys, taken = list[str](), Counter[str]()
        for row in self.rows:  # Gluon gives several operators one name
            key = name = "" if row.op == VARIABLE else row.name.replace(".", "_") or row.op
            while key and taken[key]:
                key, taken[name] = f"{name}_{taken[name]}", taken[name] + 1
            taken[key] += 1
            self.keys.append(key)
        last = {source: place for place, row in enumerate(self.rows) for source, _ in row.inputs}
        self.finished: list[list[int]] = [[] for _ in self.rows]
        for source in last.keys() - {source for source, _ in self.heads}:
            self.finished[last[source]].append(source)

    def _fixed_settings(self) -> dict[str, object]:
        """It never changes, so compiled code has nothing to watch here."""
        return {}


def _predicting(row: Row, rows: list[Row], known: Collection[str]) -> Row:
    """An output layer whose labels nobody gives is just its prediction."""
    if row.op not in _PREDICTIONS or len(row.inputs) != 2:
        return row
    if (label := rows[row.inputs[1][0]]).op != VARIABLE or label.name in known:
        return row
    op, settings, given = _PREDICTIONS[row.op], {}, understood(row.settings)
    if given.get("multi_output") or given.get("preserve_shape"):
        op, settings = "softmax", {"axis": "1" if given.get("multi_output") else "-1"}
    return Row(op, row.name, settings, row.inputs[:1])


def _statistics(rows: Sequence[Row]) -> set[str]:
    """The variables that MXNet calls auxiliary: they are saved, but not learned."""
    return {rows[source].name for row in rows if row.op in _NORMS for source, _ in row.inputs[3:]}


def _stated_shape(row: Row) -> tuple[int, ...] | None:
    shape = understood({"shape": row.settings.get("__shape__", "None")})["shape"]
    return (
        tuple(shape)
        if isinstance(shape, tuple | list) and shape and all(type(n) is int for n in shape)
        else None
    )


def _usual_values(name: str) -> str | None:
    if name.endswith(("gamma", "_var")):
        return "ones"
    return "zeros" if name.endswith(("bias", "beta", "_mean")) else None


def _shaped(inputs: list[Any], row: Row, settings: dict[str, Any]) -> list[Any]:
    """While `infer_shape` runs, a parameter gets its shape from the operator that reads it."""
    data = next((x for x in inputs if isinstance(x, BaseArray)), None)
    return [
        x.settled(row.op, data, settings) if type(x) is Unshaped and data is not None else x
        for x in inputs
    ]


def export(block: HybridBlock, layout: Any, numpy_like: bool, path: PathLike, epoch: int) -> None:
    """Write the two files. `layout` is a call's arguments, with `...` for each array."""
    stem, leaves = as_path(path, "export"), leaves_of(layout)
    count = sum(leaf is ... for leaf in leaves)
    names = iter(["data"] if count == 1 else [f"data{i}" for i in range(count)])

    def symbol(leaf: Any) -> Any:
        call = tracing.Call(VARIABLE, next(names), {}) if leaf is ... else None
        return leaf if call is None else tracing.Symbol(call, 0, numpy_like)

    outputs = leaves_of(block(*refilled(layout, map(symbol, leaves))))
    if not outputs or not all(isinstance(x, tracing.Symbol) for x in outputs):
        raise tracing.cannot("a result that the operators of F did not compute")
    rows, heads, parameters = tracing.listed(outputs)
    statistics, kind = _statistics(rows), array_kind(numpy_like)
    arrays = {
        f"{'aux' if param.name in statistics else 'arg'}:{param.name}": kind._wrap(
            param._reduce()._tensor
        )
        for param in filter(None, parameters)
    }
    save(f"{stem}-{epoch:04d}.params", arrays)
    files.write(Path(f"{stem}-symbol.json"), rows, heads, numpy_like)
