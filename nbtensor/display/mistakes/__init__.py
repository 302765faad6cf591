"""A shape mistake, drawn: its operands, the axes that clash, the user's line and the likely fix."""

from nbtensor.display.mistakes.explaining import (
    explain_error,
    explain_pytorch_warning,
    explain_warning,
)
from nbtensor.display.mistakes.page import mistake_html, mistake_text

__all__ = [
    "explain_error",
    "explain_pytorch_warning",
    "explain_warning",
    "mistake_html",
    "mistake_text",
]
