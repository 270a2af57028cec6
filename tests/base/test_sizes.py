import numpy as np
import pytest

from cymempool._base.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("value", "size"),
    [
        (0, 0),
        (np.int64(7), 7),
        ("4096", 4096),
        ("12 B", 12),
        ("2GiB", 2 << 30),
        (" 500 MB ", 500_000_000),
        ("1.5kib", 1536),
        (".5 MiB", 1 << 19),
        ("1TB", 10**12),
        ("80%", 800),
        ("12.5 %", 125),
        ("9007199254740993", 2**53 + 1),
    ],
)
def test_sizes_are_read_exactly(value, size):
    assert parse_size(value, lambda: 1000) == size


@pytest.mark.parametrize(
    "value", ["", "GiB", ".", "-1", "2 G", "2 gigs", "1,5GiB", "1e9", "0.8", "101%", "nan", "9999999 PiB", -1]
)
def test_a_bad_size_is_named_in_the_error(value):
    with pytest.raises(ValueError, match=repr(value)):
        parse_size(value, lambda: 1000)


@pytest.mark.parametrize("value", [0.8, None, True, b"1"])
def test_a_size_of_another_type_is_a_type_error(value):
    with pytest.raises(TypeError, match=type(value).__name__):
        parse_size(value)


def test_a_percentage_needs_a_total():
    with pytest.raises(ValueError, match="percentage"):
        parse_size("5%")


def test_sizes_are_written_in_the_largest_unit_that_they_fill():
    sizes = (1023, 1024, 6 << 30, 10**400)
    assert [format_size(size) for size in sizes] == ["1023 B", "1.0 KiB", "6.0 GiB", "8.0 EiB or more"]
