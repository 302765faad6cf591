"""`HybridBlock`: a block that is given its parameters, and that `hybridize()` compiles."""

from __future__ import annotations

from typing import Any

from nbtensor.core.modes import MODE
from nbtensor.core.nests import leaves_of
from nbtensor.mx.arrays import BaseArray, face
from nbtensor.mx.context import Context, current_context
from nbtensor.mx.gluon.base import Block
from nbtensor.mx.gluon.parameter_dict import ParameterDict
from nbtensor.mx.gluon.values import to_arrays, to_tensors

__all__ = ["Block", "HybridBlock", "SymbolBlock"]


class HybridBlock(Block):
    """A block that can be compiled. Define `hybrid_forward(self, F, x, ...)`.

    `F` is always `nd`, with `F.np` and `F.npx`. Each parameter that is an attribute arrives as a
    keyword argument.
    """

    def __init__(self, prefix: str | None = None, params: ParameterDict | None = None) -> None:
        super().__init__(prefix, params)
        self._active = False
        self._programs = _Programs()

    def hybrid_forward(self, F: Any, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define hybrid_forward(self, F, x).")

    def forward(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        first = x if isinstance(x, BaseArray) else self._first_array((x, *args))
        ctx = first._ctx
        if self._active and ctx.device_type != "gpu" and MODE.get().plain and not kwargs:
            return self._programs.run(self, first, (x, *args))
        return self._run(ctx, x, *args, **kwargs)

    def _first_array(self, args: tuple[Any, ...]) -> BaseArray:
        for leaf in leaves_of(args):
            if isinstance(leaf, BaseArray):
                return leaf
        raise ValueError(
            f"{type(self).__name__} takes MXNet arrays, but got a {type(args[0]).__name__}. Make "
            "one with nd.array(data)."
        )

    def _run(self, ctx: Context, /, *args: Any, **kwargs: Any) -> Any:
        if ctx is not current_context() and ctx._of_results is ctx:
            with ctx:
                return self._run(ctx, *args, **kwargs)
        for name, param in self._reg_params.items():
            if param._deferred_init is not None:
                self._finish_init(args)
            kwargs[name] = param.data(ctx)
        return self.hybrid_forward(face("nd"), *args, **kwargs)

    def _finish_init(self, args: tuple[Any, ...]) -> None:
        params = [*self._reg_params.values(), *self.params.values()]
        if not all(param._has_shape() for param in params):
            self.infer_shape(*args)
        for param in params:
            param._finish_deferred_init()

    def infer_shape(self, *args: Any) -> None:
        """Work out the unknown sizes of its parameters from these inputs.

        By default it watches which operators `hybrid_forward` gives them to. Where that is not
        enough, override it to set `self.weight.shape`.
        """
        from nbtensor.mx.gluon.inference import infer_shapes

        infer_shapes(self, self._first_array(args)._ctx, args)

    def register_child(self, block: Block, name: str | None = None) -> None:
        if not isinstance(block, HybridBlock):
            raise ValueError(
                f"The children of a HybridBlock must be HybridBlocks too, but got a "
                f"{type(block).__name__}. In place of Sequential, use HybridSequential."
            )
        super().register_child(block, name)

    def hybridize(self, active: bool = True, *args: Any, **kwargs: Any) -> None:
        """Run as native code, forward and backward, from the second call on.

        Code that cannot be compiled runs as before, and one line of the log says why.

        Args:
            active: False goes back to running op by op.
            args: MXNet's hints, such as `static_alloc`, have no effect; nor have `kwargs`.
        """
        self._active, self._programs = bool(active), _Programs()
        for child in self._children.values():
            child.hybridize(False)  # it is compiled as a part of this block

    @property
    def _last_compiled(self) -> Any:
        """What `nbt.explain` explains."""
        return self._programs.latest

    def export(self, path: str, epoch: int = 0, remove_amp_cast: bool = True) -> None:
        """Not supported, as it writes symbols. The error names the ways that work."""
        raise NotImplementedError(
            "export writes MXNet's symbol files, which are not supported. For the graph with its "
            f"weights, call nbt.export_onnx(net, '{path}.onnx', example=x). For the weights alone, "
            f"call nbt.save(net, '{path}.safetensors') or net.save_parameters('{path}.params')."
        )


class _Programs:
    """A hybridized block's compiled forms: one for each context and class of array."""

    def __init__(self) -> None:
        self.compiled: dict[tuple[Context, type[BaseArray]], Any] = {}
        self.latest: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Programs, ()

    def _fixed_settings(self) -> dict[str, Any]:
        """Compiled code does not depend on what else has been compiled."""
        return {}

    def run(self, block: HybridBlock, first: BaseArray, args: tuple[Any, ...]) -> Any:
        ctx, kind = key = first._ctx._of_results, type(first)
        if (compiled := self.compiled.get(key)) is None:
            # The first call settles the shapes of the parameters, and shows mistakes as they are.
            out = block._run(ctx, *args)
            self.compiled[key] = _compile(block, ctx, kind)
            return _listed(out)
        self.latest = compiled
        tensors = (first._tensor,) if len(args) == 1 and first is args[0] else to_tensors(args)
        return _listed(to_arrays(compiled(*tensors), kind, ctx))


def _compile(block: HybridBlock, ctx: Context, kind: type[BaseArray]) -> Any:
    from nbtensor.compiler.jit import jit

    def forward(*tensors: Any) -> Any:
        return to_tensors(block._run(ctx, *to_arrays(tensors, kind, ctx)))

    forward.__name__ = forward.__qualname__ = type(block).__name__
    return jit(forward)


def _listed(out: Any) -> Any:
    """Several results of a hybridized block are a list, even if its code returns a tuple."""
    return [_listed(item) for item in out] if type(out) in (tuple, list) else out


class SymbolBlock(HybridBlock):
    """Not supported, as there are no symbols."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.imports()

    @staticmethod
    def imports(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            "SymbolBlock is not supported, as there are no symbols. Build the network from Gluon "
            "blocks and call load_parameters, or open its ONNX file with nbt.Graph.load."
        )
