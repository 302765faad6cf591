"""Parameters by their full names."""

from __future__ import annotations

from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import Any

import numpy as np

from nbtensor.mx import initializer
from nbtensor.mx.context import Context
from nbtensor.mx.gluon import files
from nbtensor.mx.gluon.parameter import Constant, Contexts, Parameter
from nbtensor.mx.gluon.values import as_array, require


class ParameterDict:
    """Parameters by name, as `block.params` and `collect_params()` give them.

    Args:
        prefix: What `get` puts before each name.
        shared: Another such dict, in which `get` looks before it makes a new parameter.
    """

    def __init__(self, prefix: str = "", shared: ParameterDict | None = None) -> None:
        self._prefix, self._shared = prefix, shared
        self._params: dict[str, Parameter] = {}

    def __repr__(self) -> str:
        lines = "\n".join(f"  {param}" for param in self.values())
        return f"{self._prefix}{' ' * bool(self._prefix)}(\n{lines}\n)"

    def __getitem__(self, name: str) -> Parameter:
        return self._params[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._params)

    def items(self) -> ItemsView[str, Parameter]:
        return self._params.items()

    def keys(self) -> KeysView[str]:
        return self._params.keys()

    def values(self) -> ValuesView[Parameter]:
        return self._params.values()

    @property
    def prefix(self) -> str:
        return self._prefix

    def _find(self, name: str) -> Parameter | None:
        if name not in self._params and self._shared and name in self._shared._params:
            self._params[name] = self._shared[name]
        return self._params.get(name)

    def get(self, name: str, **kwargs: Any) -> Parameter:
        """The parameter called `prefix + name`, which is made if it is not there or shared.

        Args:
            name: Without the prefix.
            kwargs: Those of `Parameter`. They must agree with one that exists.
        """
        name = self._prefix + name
        if (param := self._find(name)) is None:
            param = self._params[name] = Parameter(name, **kwargs)
            return param
        for setting, wanted in kwargs.items():
            present = getattr(param, setting, None)
            if present is None:
                setattr(param, setting, wanted)
                continue
            if setting == "shape" and wanted is not None:
                wanted = tuple(np.atleast_1d(wanted).tolist())
                if len(wanted) == len(present):  # each side fills in what the other does not know
                    pairs = list(zip(wanted, present, strict=True))
                    wanted = tuple(a if a > 0 else b for a, b in pairs)
                    if all(b <= 0 or a <= 0 or a == b for a, b in pairs):
                        param._shape = present = wanted
            elif setting == "dtype":
                wanted, present = np.dtype(wanted), np.dtype(present)
            require(
                wanted is None or wanted == present,
                f"Parameter {name!r} exists with {setting} {present}, but {wanted} is asked for. "
                "Blocks that share a parameter must agree about it.",
            )
        return param

    def get_constant(self, name: str, value: Any = None) -> Parameter:
        """The constant called `prefix + name`, which is made from `value` if it is not there."""
        name = self._prefix + name
        if (param := self._find(name)) is None:
            if value is None:
                raise KeyError(f"There is no constant called {name!r}. Pass its value to make it.")
            param = self._params[name] = Constant(name, value)
        elif value is not None:
            same = isinstance(param, Constant) and np.array_equal(param.value, as_array(value))
            require(same, f"{name!r} exists, and is not a constant with this value. Rename it.")
        return param

    def update(self, other: ParameterDict | Mapping[str, Parameter]) -> None:
        """Add the parameters of `other`."""
        for name, param in other.items():
            require(
                self._params.get(name, param) is param,
                f"Two different parameters are called {name!r}. Give their blocks other prefixes.",
            )
        self._params.update(other.items())

    def initialize(
        self,
        init: Any = None,
        ctx: Contexts = None,
        verbose: bool = False,
        force_reinit: bool = False,
    ) -> None:
        """Initialize each parameter. The arguments are those of `Block.initialize`."""
        init = initializer.create("uniform" if init is None else init)
        if verbose:
            init.set_verbosity(True)
        for param in self.values():
            param.initialize(None, ctx, init, force_reinit)

    def zero_grad(self) -> None:
        """Set every gradient to zeros."""
        for param in self.values():
            param.zero_grad()

    def reset_ctx(self, ctx: Contexts) -> None:
        """Move every parameter to another context, or to several."""
        for param in self.values():
            param.reset_ctx(ctx)

    def list_ctx(self) -> list[Context]:
        """The contexts that hold any of the parameters."""
        return list(dict.fromkeys(ctx for param in self.values() for ctx in param.list_ctx()))

    def setattr(self, name: str, value: Any) -> None:
        """Set an attribute of every parameter, such as "grad_req" or "lr_mult"."""
        for param in self.values():
            setattr(param, name, value)

    def save(self, filename: str, strip_prefix: str = "") -> None:
        """Write a `.params` file with the full names, less `strip_prefix`."""
        if strays := [name for name in self if not name.startswith(strip_prefix)]:
            raise ValueError(
                f"{strays[0]!r} does not begin with {strip_prefix!r}. Make child blocks inside "
                "name_scope(), or use save_parameters."
            )
        files.save(filename, {name.removeprefix(strip_prefix): p for name, p in self.items()})

    def load(
        self,
        filename: str,
        ctx: Contexts = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
        restore_prefix: str = "",
        cast_dtype: bool = False,
        dtype_source: str = "current",
    ) -> None:
        """Read a file of full names, less `restore_prefix`. See `Block.load_parameters`."""
        options = (allow_missing, ignore_extra, restore_prefix, filename, cast_dtype, dtype_source)
        self.load_dict(files.read(filename), ctx, *options)

    def load_dict(
        self,
        param_dict: Mapping[str, Any],
        ctx: Contexts = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
        restore_prefix: str = "",
        filename: str | None = None,
        cast_dtype: bool = False,
        dtype_source: str = "current",
    ) -> None:
        """As `load`, from a dict of arrays."""
        arrays = {restore_prefix + files.plain_name(name): x for name, x in param_dict.items()}
        source = str(filename or "the dict")
        files.match(self._params, arrays, source, allow_missing, ignore_extra, AssertionError)
        files.fill(self._params, arrays, ctx, cast_dtype, dtype_source)
