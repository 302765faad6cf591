"""The facts about a processor that shape the code."""

from dataclasses import dataclass


def power_of_two(count: int) -> int:
    """The smallest that is at least `count`."""
    return 1 << (count - 1).bit_length()


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    features: str
    lanes: int  # of float32 in a vector register
    registers: int

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def lanes_for(self, size: int) -> int:
        """The vector length for an axis of this size: a short one needs no full register."""
        return min(self.lanes, power_of_two(size))

    def vectors_in(self, size: int) -> int:
        return -(-size // self.lanes)
