"""Properties of parsing and formatting sizes. conftest.py seeds hypothesis."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugfit.utils.errors import InputError
from snugfit.utils.units import format_size, parse_sizes

MIB = 2**20
GIB = 2**30
UNITS = {
    "": GIB,
    "B": 1,
    "K": 2**10,
    "KiB": 2**10,
    "KB": 10**3,
    "M": MIB,
    "MiB": MIB,
    "MB": 10**6,
    "G": GIB,
    "Gi": GIB,
    "GiB": GIB,
    "GB": 10**9,
    "T": 2**40,
    "TiB": 2**40,
    "TB": 10**12,
}
byte_counts = st.integers(0, 2**44)
separators = st.sampled_from([",", " ", ", ", " , "])


@pytest.mark.parametrize("unit", UNITS)
@given(number=st.integers(0, 4096), space=st.sampled_from(["", " "]), case=st.sampled_from([str, str.lower, str.upper]))
def test_a_unit_multiplies_its_number_however_it_is_written(unit, number, space, case):
    assert parse_sizes(f"{number}{space}{case(unit)}", "--flag") == [number * UNITS[unit]]


@given(st.lists(byte_counts, min_size=1, max_size=8), separators)
def test_a_list_and_its_text_give_the_same_sizes_in_order(sizes, separator):
    words = [f"{size}B" for size in sizes]
    assert parse_sizes(words, "--flag") == sizes
    assert parse_sizes(separator.join(words), "--flag") == sizes


@given(st.integers(1, 8))
def test_one_size_more_than_allowed_is_refused(max_count):
    assert len(parse_sizes([1] * max_count, "--flag", max_count=max_count)) == max_count
    with pytest.raises(InputError, match=r"^--flag "):
        parse_sizes([1] * (max_count + 1), "--flag", max_count=max_count)


@given(st.text("0123456789.,- gGiBkxe", max_size=10))
def test_any_text_gives_sizes_or_an_error_that_names_the_flag(text):
    try:
        sizes = parse_sizes(text, "--flag")
    except InputError as error:
        assert str(error).startswith(f"--flag {text}: ")
    else:
        assert sizes and min(sizes) >= 0


@given(byte_counts)
def test_a_formatted_size_parses_back_to_within_half_its_last_digit(size):
    last_digit = 0.01 * GIB if size >= GIB else 0.1 * MIB
    assert parse_sizes(format_size(size), "--flag") == [pytest.approx(size, abs=last_digit / 2 + 1)]
