"""Parses and formats sizes, rates and times as people write them."""

import math
import re

_QUANTITY = re.compile(r"(\d+\.?\d*(?:[eE][-+]?\d+)?|\.\d+)\s*(.*)")
_SIZE_UNIT = re.compile(r"(?:([kmgtp])(i?))?(b|bytes?|bits?)?", re.IGNORECASE)
_SECONDS = {"": 1, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def _split(value: object, example: str) -> tuple[float, str]:
    text = str(value).strip()
    if "," in text:
        raise ValueError(f"the comma in '{text}' is ambiguous: use a decimal point and no separators")
    match = _QUANTITY.fullmatch(text.replace("_", ""))
    if not match or not math.isfinite(float(match[1])):
        raise ValueError(f"cannot read '{text}': expected something like {example}, and not negative")
    return float(match[1]), match[2]


def _bytes_in(unit: str) -> float:
    match = _SIZE_UNIT.fullmatch(unit)
    if not match:
        raise ValueError(f"unknown unit '{unit}': use B, kB, MB, GB, TB, KiB, MiB, GiB, TiB or Gbit")
    prefix, binary, base = match.groups("")
    if prefix.isupper() and base == "b":
        raise ValueError(f"'{unit}' may mean bits or bytes: write {unit[:-1]}bit or {unit[:-1]}B")
    scale = (1024.0 if binary else 1000.0) ** ("kmgtp".index(prefix.lower()) + 1) if prefix else 1
    return scale / 8 if base.lower().startswith("bit") else scale


def parse_size(value: object) -> int:
    number, unit = _split(value, "100kB or 256KiB")
    return round(number * _bytes_in(unit))


def parse_rate(value: object) -> float:
    number, unit = _split(value, "2.5GB/s or 11Gbit/s")
    return number * _bytes_in(re.sub(r"\s*/\s*s(ec)?$", "", re.sub(r"bps$", "bit", unit)).removesuffix("ps"))


def parse_seconds(value: object) -> float:
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", str(value).strip()):
        days, hours, minutes, seconds = (int(part) for part in clock.groups("0"))
        return float(((days * 24 + hours) * 60 + minutes) * 60 + seconds)
    number, unit = _split(value, "90, 3.5ms, 10min or 01:30:00")
    if unit not in _SECONDS:
        raise ValueError(f"cannot read '{value}': expected something like 90, 3.5ms, 10min or 01:30:00")
    return number * _SECONDS[unit]


def parse_count(value: object) -> int:
    number, unit = _split(value, "8 or 1e3")
    if unit or number != int(number):
        raise ValueError(f"'{value}' is not a whole number")
    return int(number)


def format_number(value: float) -> str:
    """Formats a number with three significant digits, or with all the digits before the point."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def format_size(size_bytes: float) -> str:
    power = min(int(math.log10(max(size_bytes * 1.0005, 1)) // 3), 5)
    return f"{format_number(size_bytes / 1000**power)} {('B', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"


def format_block(size_bytes: int) -> str:
    """Formats a size in binary units if it is a whole number of them, as read and file sizes often are."""
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size_bytes % (1 << shift) == 0 and 0 < size_bytes >> shift < 1024:
            return f"{size_bytes >> shift} {unit}"
    return format_size(size_bytes)


def format_rate(bytes_per_s: float) -> str:
    return f"{format_size(bytes_per_s)}/s"


def format_seconds(seconds: float) -> str:
    for scale, unit in ((3600, "h"), (60, "min")):
        if seconds >= 2 * scale:
            return f"{format_number(seconds / scale)} {unit}"
    return f"{format_number(seconds * 1000)} ms" if 0 < seconds < 1 else f"{format_number(seconds)} s"
