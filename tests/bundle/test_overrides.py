import pytest

from monai_trt.bundle.overrides import like


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (4, "2", 2),
        (0.5, "1e-1", 0.1),
        (True, "false", False),
        ([96, 96], ["32", "32", "32"], [32, 32, 32]),
        ({"overlap": 0.5, "mode": "constant"}, {"overlap": "0.25", "mode": "1"}, {"overlap": 0.25, "mode": "1"}),
        (4, "@other", "@other"),
        (4, "null", "null"),
        ("name", "007", "007"),
        (None, "4", "4"),
    ],
)
def test_text_becomes_a_number_only_where_the_config_has_one(old, new, expected):
    assert repr(like(old, new)) == repr(expected)
