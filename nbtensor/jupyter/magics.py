"""`%tensors` and `%nbtensor`, and the drawn mistakes: what the extension adds besides cards."""

import re
from typing import Any
from weakref import WeakKeyDictionary

from nbtensor.core import shape_warnings
from nbtensor.display import listings
from nbtensor.display.options import as_switch, options
from nbtensor.jupyter.mistakes import Explainer

_MOST_ROWS = 30

_installed: WeakKeyDictionary[Any, "_Additions"] = WeakKeyDictionary()


def install(shell: Any) -> None:
    if shell not in _installed:
        _installed[shell] = _Additions(shell)


def remove(shell: Any) -> None:
    if shell in _installed:
        _installed.pop(shell).remove()


class _Additions:
    """All that was added to one shell, and what was there before."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._explainer = Explainer(shell)
        self._before = self._values()
        self._ours = {"tensors": self.tensors, "nbtensor": self.nbtensor}
        table = shell.magics_manager.magics["line"]
        self._displaced = {name: table[name] for name in self._ours if name in table}
        table.update(self._ours)

    def remove(self) -> None:
        table = self._shell.magics_manager.magics["line"]
        for name, magic in self._ours.items():
            if table.get(name) is magic:
                del table[name]
                if name in self._displaced:
                    table[name] = self._displaced[name]
        self._restore(self._before)
        self._explainer.remove()

    def tensors(self, line: str) -> None:
        """List the live arrays, largest first, with what keeps each alive.

        %tensors          the 30 largest
        %tensors --all    every one
        %tensors w* net*  those whose names match
        %tensors --free   first forget all outputs: Out, _, __, ___ and _N
        """
        from nbtensor.jupyter.live_arrays import find_live_arrays

        words = line.partition("#")[0].split()
        flags = {word for word in words if word.startswith("-")}
        if unknown := flags - {"--all", "--free"}:
            raise _usage(f"There is no flag {min(unknown)}. Choose from --all and --free.")
        if "--free" in flags:
            self._forget_outputs()
        everything = "--all" in flags
        patterns = [word for word in words if word not in flags]
        listing = find_live_arrays(
            self._shell.user_ns, patterns, grouped=not (everything or patterns)
        )
        self._publish(listings.arrays_bundle(listing, None if everything else _MOST_ROWS))

    def _forget_outputs(self) -> None:
        if self._shell.displayhook.do_full_cache:
            self._shell.displayhook.flush()
        for name in ("_", "__", "___"):  # `%reset out` misses these
            self._shell.user_ns_hidden.pop(name, None)

    def nbtensor(self, line: str) -> None:
        """Show or change nbtensor's options.

        %nbtensor                       show them all
        %nbtensor digits=50 images=off  change some
        %nbtensor reset                 go back to the defaults
        """
        words = re.sub(r"\s*=\s*", "=", line.partition("#")[0]).split()
        if not words:
            self._publish(listings.options_bundle(self._described()))
        elif words == ["reset"]:
            options.reset()
            self._restore({"errors": True, "warnings": True})
        else:
            if len(words) == 2 and "=" not in "".join(words):
                words = ["=".join(words)]
            before = self._values()
            try:
                for word in words:
                    self._set(*word.partition("=")[::2])
            except ValueError as error:
                self._restore(before)  # a line takes effect whole, or not at all
                raise _usage(str(error)) from None

    def _described(self) -> list[tuple[str, object, str]]:
        return [
            *options.describe(),
            ("errors", self._explainer.draws, "draw shape errors and warnings"),
            (
                "warnings",
                shape_warnings.enabled,
                "warn of likely mistakes in broadcasting and softmax",
            ),
        ]

    def _values(self) -> dict[str, object]:
        return {name: value for name, value, _ in self._described()}

    def _restore(self, values: dict[str, object]) -> None:
        present = self._values()
        for name, value in values.items():
            if present[name] != value:
                self._set(name, str(value))

    def _set(self, name: str, value: str) -> None:
        if name not in (known := self._values()):
            raise ValueError(f"There is no option {name!r}. Choose from {', '.join(known)}.")
        if not value:
            raise ValueError(
                f"Give {name} a value, as in %nbtensor {name}={listings.typed(known[name])}."
            )
        if name == "errors":
            self._explainer.draws = as_switch(name, value)
        elif name == "warnings":
            shape_warnings.switch(as_switch(name, value))
        else:
            options.set(name, value)

    def _publish(self, bundle: dict[str, str]) -> None:
        self._shell.display_pub.publish(bundle)


def _usage(message: str) -> Exception:
    """An error that IPython shows without a traceback."""
    from IPython.core.error import UsageError

    return UsageError(message)
