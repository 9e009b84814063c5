import pytest

from tightfit.device.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("size", "count"),
    [
        (4096, 4096),
        ("4096", 4096),
        ("20GiB", 20 * 2**30),
        ("20 GB", 20 * 10**9),
        ("24gb", 24 * 10**9),
        ("24Gb", 24 * 10**9),
        ("1.5G", 1_500_000_000),
        (" .5 Mi ", 2**19),
        ("12 bytes", 12),
    ],
)
def test_sizes_as_people_type_them(size, count):
    assert parse_size(size, "budget") == count


@pytest.mark.parametrize("size", [0.8, 2e9, True, None, 0, -1, "", "0.8", "1,5G", "-1GB", "3 GiBs", "GB"])
def test_a_bad_size_names_the_argument(size):
    with pytest.raises((TypeError, ValueError), match="fit: budget"):
        parse_size(size, "fit: budget")


def test_format_picks_the_unit():
    assert [format_size(n) for n in (12, 1536, 3 * 2**30)] == ["12 B", "1.5 KiB", "3.00 GiB"]
