"""What there is to say about a mistake. It holds no array and no frame.

In a sentence, `backticks` mark code.
"""

from dataclasses import dataclass, field

from nbtensor.graph.sizes import Shape


@dataclass(frozen=True)
class Quote:
    """Some lines of the user's code, as written or as they should be, with one part marked."""

    place: str  # such as "cell 9, line 5"; empty for code that is not the user's
    line: int | None
    before: str
    marked: str
    after: str
    comment: str = ""

    @property
    def text(self) -> str:
        return self.before + self.marked + self.after


@dataclass(frozen=True)
class Fix:
    words: str  # they follow "Try" or "Or"
    code: Quote | None = None


@dataclass
class DrawnOperand:
    name: str
    shape: Shape
    origin: str = ""
    marked: dict[int, str] = field(default_factory=dict)  # the axes that clash, each with a word
    upright: bool = False  # a vector that counts as a column
    drawn: Shape | None = None  # the sizes to draw, if the shape has a -1


@dataclass
class Mistake:
    kind: str  # such as "ShapeError"
    rule: str  # the sentence that the code goes against
    operands: list[DrawnOperand]
    signs: list[str]  # what stands between the operands
    fixes: list[Fix] = field(default_factory=list)
    aligned: bool = False  # the axes pair up from the right, which a table shows best
    quote: Quote | None = None
    layer: str = ""  # the layer that was running, such as "`model[2]`"
