"""The card of a table."""

import pandas as pd

import nbtensor as nbt


def test_the_card_shows_each_decision_and_keeps_text_as_text():
    frame = pd.DataFrame(
        {
            "id": range(6),
            "<i>size": [1, None, 3, 4, 5, 7],
            "colour": ['"><b>red', "blue"] * 3,
            "label": list("ababaa"),
        }
    )
    table = nbt.read_table(frame, "label")
    bundle = table._repr_mimebundle_()
    card = bundle["text/html"]
    assert bundle["text/plain"] == str(table)
    for words in ("left out", "filled with 4 and flagged", "17%", "one-hot", "a: 4 rows", "1 to 7"):
        assert words in card
    assert "&lt;i&gt;size" in card and "<i>" not in card and "<b>red" not in card
