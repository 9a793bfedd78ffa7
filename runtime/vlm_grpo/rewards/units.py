"""Numbers with units and magnitudes, and the dates and codes that only look like arithmetic."""

import re
from decimal import Decimal

_SPELLINGS = {
    "mm": "millimeter millimetre 毫米",
    "cm": "centimeter centimetre 厘米",
    "dm": "decimeter decimetre 分米",
    "m": "meter metre 米",
    "km": "kilometer kilometre 千米 公里",
    "mg": "milligram 毫克",
    "g": "gram 克",
    "kg": "kilogram 千克 公斤",
    "ton": "tonne 吨",
    "l": "liter litre 升",
    "ml": "milliliter millilitre 毫升",
    "ms": "millisecond 毫秒",
    "s": "second sec 秒",
    "min": "minute min 分钟",
    "h": "hour hr 小时",
    "day": "day 天",
    "week": "week 周",
    "month": "month 个月",
    "year": "year yr 年",
    "in": "inch inche 英寸",
    "ft": "foot feet 英尺",
    "yd": "yard",
    "mi": "mile 英里",
    "lb": "pound lb 磅",
    "oz": "ounce",
    "deg": "degree ° 度",
    "rad": "radian 弧度",
    "°c": "摄氏度",
    "°f": "华氏度",
    "dollar": "dollar 美元",
    "cent": "cent 美分",
    "yuan": "元",
    "%": "",
    "mph": "",
    "am": "",
    "pm": "",
}
_UNITS = {
    word + plural: unit for unit, words in _SPELLINGS.items() for word in words.split() for plural in ("", "s")
}
_UNITS |= {unit: unit for unit in _SPELLINGS}
_POWERS = {"square": "2", "sq": "2", "平方": "2", "squared": "2", "cubic": "3", "立方": "3", "cubed": "3"}
_ANY_UNIT = "|".join(sorted(_UNITS, key=len, reverse=True))
_LAST_UNIT = re.compile(
    rf"(?ai)(?:(?<=[\d}})])|(?<=\\pi)) ?(?:(square|sq|cubic|平方|立方) ?)?({_ANY_UNIT})"
    rf"(?: ?\^\{{?([23])\}}?| (squared|cubed))?(?: ?(?:/|per |每) ?({_ANY_UNIT})(?:\^\{{?([23])\}}?)?)?$"
)
# Case matters here: mW is not MW. A single letter needs a space before it, because 2V could be a product.
_SYMBOL = r"[kMGTmμ](?:[NJWVAΩB]|Hz|Pa)|Hz|Pa|Ω|μ[mgs]|(?<= )[NJWVK]"
_LAST_SYMBOL = re.compile(rf"(?<=[\d}}]) ?({_SYMBOL})$")
_MAGNITUDES = {"hundred": 2, "thousand": 3, "lakh": 5, "million": 6, "billion": 9, "bn": 9, "trillion": 12}
_MAGNITUDES |= {"万亿": 12, "千亿": 11, "百亿": 10, "十亿": 9, "千万": 7, "百万": 6, "十万": 5}
_MAGNITUDES |= {"亿": 8, "万": 4, "千": 3, "百": 2, "十": 1}
_MAGNITUDE = re.compile(
    rf"(?ai)(?<![\d.,])(\d{{1,15}}(?:\.\d{{1,15}})?) ?({'|'.join(_MAGNITUDES)})s?(?![a-z米克瓦卡帕焦分字])"
)
_CODE = re.compile(r"\d:\d\d\b|\d([-/.])\d{1,2}\1\d|^\d{3,}-\d{3,}$|\d年\d{1,2}月|\d月\d{1,2}[日号]")


def is_unit(word: str) -> bool:
    return word.lower() in _UNITS or bool(re.fullmatch(_SYMBOL, word))


def split_unit(text: str) -> tuple[str, str | None]:
    """Returns the text without its final unit, and that unit in a canonical spelling."""
    tail = max(0, len(text) - 60)
    if symbol := _LAST_SYMBOL.search(text, tail):
        return (
            (text, None)
            if _is_variable(symbol[1], text[: symbol.start()])
            else (text[: symbol.start()], symbol[1])
        )
    match = _LAST_UNIT.search(text, tail)
    if not match or match[2] == "M" or _is_variable(match[2], text[: match.start()]):
        return text, None
    power = match[3] or _POWERS.get((match[1] or match[4] or "").lower(), "")
    per = f"/{_UNITS[match[5].lower()]}{match[6] or ''}" if match[5] else ""
    return text[: match.start()], f"{_UNITS[match[2].lower()]}{power}{per}".replace("mph", "mi/h")


def _is_variable(unit: str, value: str) -> bool:
    """Whether the letter is a variable and not a unit, like the m in x + 2m."""
    return bool(re.fullmatch("[A-Za-z]", unit) and re.search(r"(?<![eE{])[-+]", value[1:]))


def with_magnitudes_written_out(text: str) -> str:
    return _MAGNITUDE.sub(lambda match: f"{Decimal(match[1]).scaleb(_MAGNITUDES[match[2].lower()]):f}", text)


def is_code(truth: str) -> bool:
    """Whether the label is a time, a date or a telephone number. These must not be evaluated as arithmetic."""
    return bool(_CODE.search(truth))


def same_code(answer: str, truth: str) -> bool:
    numbers = [[digits.lstrip("0") for digits in re.findall(r"\d+", text)] for text in (answer, truth)]
    both = re.sub("下午|晚上", " pm ", re.sub("上午|早上|凌晨", " am ", f"{answer} {truth}".lower()))
    return numbers[0] == numbers[1] and len(set(re.findall(r"(?<![a-z])([ap])\.?m\b", both))) < 2
