"""What all optimisers share: the loop over parameters, their state, and the write."""

import copy
from collections.abc import Iterable
from typing import Any, Self

from nbtensor.arrays.modes import MODE, Switch, pause
from nbtensor.arrays.tensor import Tensor, seen_now
from nbtensor.arrays.tracing import Trace
from nbtensor.arrays.writing import write
from nbtensor.graph.errors import GradientError

State = tuple[Tensor, ...]


class Optimizer:
    """The base of all optimisers. A subclass gives the rule for one parameter: `update`.

    Settings are plain attributes. Floats among them, such as `lr`, may change at any time, also
    under compiled training.
    """

    def __init__(self, params: Iterable[Tensor], lr: float) -> None:
        name = type(self).__name__
        if isinstance(params, Tensor) or hasattr(params, "parameters"):
            raise TypeError(
                f"{name} takes a list of tensors, but got one {type(params).__name__}. "
                "Pass model.parameters(), or [x]."
            )
        self.params = list({id(param): param for param in params}.values())
        if not self.params:
            raise ValueError(f"{name} got no parameters. Pass model.parameters().")
        for param in self.params:
            if not isinstance(param, Tensor) or param.dtype.kind != "f":
                kind = getattr(param, "dtype", "") if isinstance(param, Tensor) else type(param)
                raise TypeError(f"{name} takes float tensors, but got {kind}. Use nn.Parameter.")
        self.lr = self._checked("lr", lr)
        self._states: dict[Tensor, State] = {}

    def initial_state(self, param: Tensor) -> State:
        """What to remember about one parameter before its first step."""
        return ()

    def update(self, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        """The parameter's next value and its next state. Change neither in place."""
        raise NotImplementedError(f"{type(self).__name__} must define update(param, grad, state).")

    def step(self) -> None:
        """Update each parameter that has a fresh gradient. That uses it up; it stays readable."""
        cells = [(param, seen_now(param)._cell) for param in self.params]
        fresh = [(param, cell) for param, cell in cells if cell.fresh]
        if not fresh:
            raise GradientError(
                f"{type(self).__name__}.step(): none of its {len(cells)} parameters has a fresh "
                "gradient. Call loss.backward() before each step, and check that the optimiser "
                "was made from the parameters of the model in use."
            )
        trace = MODE.get().trace
        rule = self if trace is None else self._with_symbolic_settings(trace)
        with pause():
            for param, cell in fresh:
                state = self._state_of(param)
                assert cell.grad is not None
                value, following = rule.update(param, cell.grad, state)
                pairs = zip((param, *state), (value, *following), strict=True)
                changes = [(old, new) for old, new in pairs if new is not old]
                # A rule may hand back one of its inputs in another's place, as in (new, previous).
                olds = {id(old) for old, _ in changes}
                for old, new in [(o, n.copy() if id(n) in olds else n) for o, n in changes]:
                    write(old, new)
                cell.fresh = False

    def zero_grad(self) -> None:
        """Set every `.grad` to None. Training never needs this, as `backward()` overwrites."""
        for param in self.params:
            param.grad = None

    def __repr__(self) -> str:
        settings = [
            f"{name}={value!r}"
            for name, value in vars(self).items()
            if name != "params" and not name.startswith("_")
        ]
        return f"{type(self).__name__}({', '.join(settings)})"

    def _checked(self, name: str, value: float, below: float = float("inf")) -> float:
        if not 0 <= value < below:
            raise ValueError(
                f"{type(self).__name__}: {name} is {value}. It must be 0 or more, below {below}."
            )
        return float(value)

    def _state_of(self, param: Tensor) -> State:
        if param not in self._states:
            with Switch(trace=None, recording=False):
                self._states[param] = tuple(part.copy() for part in self.initial_state(param))
        return self._states[param]

    def _is_run_time(self, name: str, value: Any) -> bool:
        """Whether compiled code reads this setting as it runs. An exact 0 switches a term off."""
        return name == "lr" or (isinstance(value, float) and value != 0)

    def _fixed_settings(self) -> dict[str, Any]:
        """All that compiled code takes for granted about this optimiser."""

        def fixed(name: str, value: Any) -> Any:
            if type(value) is tuple:
                return tuple(fixed(name, item) for item in value)
            return float if self._is_run_time(name, value) else value

        for param in self.params:
            if param._cell.attached:
                self._state_of(param)
        return {name: fixed(name, value) for name, value in vars(self).items()}

    def _with_symbolic_settings(self, trace: Trace) -> Self:
        """A twin whose float settings are inputs of the graph."""

        def symbolic(name: str, value: Any, *place: int) -> Any:
            if type(value) is tuple and not place:
                return tuple(symbolic(name, item, i) for i, item in enumerate(value))
            if not self._is_run_time(name, value):
                return value
            return trace.setting(
                name,
                lambda: getattr(self, name)[place[0]] if place else getattr(self, name),
                nonzero=name != "lr",
            )

        twin = copy.copy(self)
        vars(twin).update({name: symbolic(name, value) for name, value in vars(self).items()})
        trace.twins.append((twin, dict(vars(twin))))
        return twin
