"""An `MXNetError` about shapes is drawn, and suggests only code that MXNet takes."""

import pytest

from nbtensor import mx
from nbtensor.display.mistakes import explain_error


def drawn(line, tmp_path):
    (cell := tmp_path / "cell.py").write_text(line)
    conv = mx.gluon.nn.Conv2D(2, 1, in_channels=3)
    conv.initialize()
    names = {"nd": mx.nd, "a": mx.nd.ones((3, 4)), "b": mx.nd.ones((5, 4)), "conv": conv}
    with pytest.raises(mx.MXNetError) as caught:
        exec(compile(line, str(cell), "exec"), names)
    return explain_error(caught.value, [str(cell)])


@pytest.mark.parametrize(
    ("line", "shape", "code"),
    [
        ("nd.dot(a, b)", (3, 4), ["nd.dot(a, b.T)"]),
        ("a.reshape(5, 3)", (3, 4), ["a.reshape(-1, 3)"]),
        ("a * b.T", (3, 4), []),
        ("nd.concat(a, b)", (3, 4), []),
        ("conv(nd.ones((1, 2, 4, 4)))", (1, 2, 4, 4), []),
    ],
)
def test_a_shape_error_is_drawn(line, shape, code, tmp_path):
    mistake = drawn(line, tmp_path)
    assert mistake.kind.startswith("MXNet") and mistake.operands[0].shape == shape
    assert [fix.code.text for fix in mistake.fixes if fix.code] == code


def test_an_error_about_dtypes_is_not(tmp_path):
    assert drawn("a + a.astype('int32')", tmp_path) is None
