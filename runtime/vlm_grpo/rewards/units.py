"""Numbers with units and magnitudes, and the dates and codes that only look like arithmetic."""

import re
from decimal import Decimal

_SPELLINGS = {
    "mm": "millimeter millimetre",
    "cm": "centimeter centimetre",
    "m": "meter metre",
    "km": "kilometer kilometre",
    "g": "gram",
    "kg": "kilogram",
    "l": "liter litre",
    "ml": "milliliter millilitre",
    "s": "second sec",
    "min": "minute",
    "h": "hour hr",
    "in": "inch inche",
    "ft": "foot feet",
    "mi": "mile",
    "lb": "pound",
    "day": "",
}
_UNITS = {
    word + plural: unit for unit, words in _SPELLINGS.items() for word in words.split() for plural in ("", "s")
}
_UNITS |= {unit: unit for unit in _SPELLINGS} | {"days": "day", "lbs": "lb", "mins": "min"}
_LAST_UNIT = re.compile(r"[\d}]\s{0,3}(?:\\(?:text|mathrm)\{\s?)?([A-Za-z]+)\}?[.$]?$")
_MAGNITUDES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_MAGNITUDE = re.compile(rf"(?i)(?<![\d.,])(\d{{1,15}}(?:\.\d{{1,15}})?) ({'|'.join(_MAGNITUDES)})\b")
_CODE = re.compile(r"\d:\d\d\b|\d([-/.])\d{1,2}\1\d|^\d{3,}-\d{3,}")


def units_differ(answer: str, truth: str) -> bool:
    """A missing unit is forgiven; another one is not."""
    matches = (_LAST_UNIT.search(text.strip()[-60:]) for text in (answer, truth))
    given, true = (match and _UNITS.get(match[1].lower()) for match in matches)
    return bool(given and true and given != true)


def with_magnitudes_written_out(text: str) -> str:
    return _MAGNITUDE.sub(lambda match: f"{Decimal(match[1]).scaleb(_MAGNITUDES[match[2].lower()]):f}", text)


def is_code(truth: str) -> bool:
    """A time, a date or a telephone number, which must not be divided or subtracted."""
    return bool(_CODE.search(truth))


def same_code(answer: str, truth: str) -> bool:
    numbers = [[digits.lstrip("0") for digits in re.findall(r"\d+", text)] for text in (answer, truth)]
    halves = {half for text in (answer, truth) for half in re.findall(r"(?<![a-z])([ap])\.?m\b", text.lower())}
    return numbers[0] == numbers[1] and len(halves) < 2
