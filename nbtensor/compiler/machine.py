"""The facts about a processor that shape the code."""

from dataclasses import dataclass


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
        return min(self.lanes, 1 << (size - 1).bit_length())

    def vectors_in(self, size: int) -> int:
        return -(-size // self.lanes)
