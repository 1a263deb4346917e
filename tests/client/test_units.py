import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard import units


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90m", 5400), (" 1D 12h", 129600), ("1.5 hours", 5400), ("2-01:00:30", 176430)],
)
def test_durations_are_read_as_typed(text, seconds):
    assert units.parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["90", "10:30", "1,5h", "-1h", "5ms", "2 months"])
def test_an_ambiguous_duration_is_refused(text):
    with pytest.raises(ValueError, match="with units"):
        units.parse_duration(text)


@given(st.integers(0, 10**9))
def test_a_formatted_duration_reads_back(seconds):
    assert units.parse_duration(units.format_duration(seconds)) == seconds


def test_sizes_need_a_unit():
    assert [units.parse_memory(text) for text in ("512M", "1.5 GiB", "1tb")] == [512, 1536, 1 << 20]
    with pytest.raises(ValueError, match="with its unit"):
        units.parse_memory("32")
