"""The `onnx` package's own node tests, for every op that can be imported."""

import re
from collections import Counter
from pathlib import Path

import onnx
from onnx_node_cases import cases, check, standing

from nbtensor.io.onnx.importing.support import supported_ops

PAGE = Path(__file__).parents[3] / "docs" / "onnx.md"
FLOATS = ("float16", "float32", "float64")

FAILURES = {
    # They expect the very numbers that NumPy's generator would draw.
    *("bernoulli", "bernoulli_double", "bernoulli_seed"),
    *("training_dropout", "training_dropout_default"),
    *("training_dropout_mask", "training_dropout_default_mask"),
    # Our log_softmax gives 0 for a class whose probability rounds to 1.
    *(f"logsoftmax_small_log_probability_{f}_axis_{axis}" for f in FLOATS for axis in (0, 1, -1)),
    *(f"sce_small_loss_{f}_{reduction}" for f in FLOATS for reduction in ("none", "sum", "mean")),
    # It counts some of the room that ceil_mode adds as padding. ONNX Runtime does not, nor do we.
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "scan_sum",  # the form of opset 8
}
if onnx.__version__.startswith("1.22."):  # our floor; later releases changed these answers
    FAILURES |= {f"resize_downsample_scales_{mode}_align_corners" for mode in ("cubic", "linear")}
    FAILURES |= {"maxunpool_export_with_output_shape"}
    FAILURES -= {"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"}


def outcomes():
    """For each case, how it went, and the error if it failed."""
    found = {}
    for case in cases():
        name = case.name.removeprefix("test_")
        found[name] = standing(case), None
        if standing(case) == "run":
            try:
                found[name] = "passed with constants" if check(case) else "passed as it is", None
            except (AssertionError, ValueError) as error:
                found[name] = "failed", error
    return found


# One test, as each worker of a parallel run would otherwise go through all the cases.
def test_only_the_listed_cases_fail_and_the_page_gives_the_counts():
    found = outcomes()
    failed = {name: error for name, (how, error) in found.items() if how == "failed"}
    assert {name: error for name, error in failed.items() if name not in FAILURES} == {}
    assert failed.keys() == FAILURES & found.keys()

    counts = Counter(how for how, _ in found.values())
    passed = counts["passed as it is"] + counts["passed with constants"]
    assert passed > 1000
    assert passed >= 0.95 * (passed + counts["failed"])

    page = PAGE.read_text()
    if f"`onnx` {onnx.__version__}" in page:  # another release has other cases
        order = ("passed as it is", "passed with constants", "failed", "other dtype", "other op")
        figures = re.findall(r"\| ([\d,]+) \|$", page, re.MULTILINE)
        assert figures == [f"{counts[how]:,}" for how in order]
        assert f"{passed:,} of the {passed + counts['failed']:,}" in page
        assert f"{len(supported_ops())} ops" in page
        assert ", ".join(sorted(supported_ops())) in " ".join(page.split())
