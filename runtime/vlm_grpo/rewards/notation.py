"""Converts an answer from everyday notation to LaTeX, and separates its formulas from its words."""

import re

from vlm_grpo.rewards.extraction import HAN, normalise_unicode
from vlm_grpo.rewards.units import is_unit, with_magnitudes_written_out

_FUNCTIONS = "sqrt|pi|arcsin|arccos|arctan|sin|cos|tan|cot|log|ln|exp"
_SIGNS = {"×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": r"\div ", "π": r"\pi ", "∞": r"\infty "}
_SIGNS |= {"±": r"\pm ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "∪": r"\cup ", "、": ",", "~": " ", "`": ""}
_TRANSLATION = str.maketrans(_SIGNS)
# These replacements are applied in order.
_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\(?:text(?:bf|it|rm|sf|up|normal)?|math(?:rm|bf|it|sf)|boldsymbol|mbox) ?\{([^{}]*)\}", r" \1 "),
        (r", ?\\! ?", ","),
        (r"\\(?:left|right|displaystyle)(?![A-Za-z])|\\!|\\?\$|(?<!\\)\\[()\[\]]|[€£¥]", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad", " "),
        (r"\{,\}|(?<=\d);(?= ?-?\d[-\d.; ]{0,40}[)\]])", ","),
        (r"\s+", " "),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\frac ?(\d)", r"\\frac{\1}"),
        (r"(\\frac\{\d+\}) ?(\d)", r"\1{\2}"),
        (r"\\Omega$", "Ω"),
        (r"(?<=\d )\\mu ?(?=[A-Za-z]$)", "μ"),
        (r"^(?:≈|\\approx) ?", ""),
        (r"(\.\d{0,9}?)(\d)\2\2+(?:\.\.\.|\\[lc]?dots)", r"\1\\overline{\2}"),
        (r" ?(?:\^ ?\{ ?\\circ ?\}|\^ ?\\circ|\\degree|°)(?: ?([CF])\b)?", r"°\1"),
        (r" ?(?:\\%|%|per ?cent\b)", "%"),
        (r"百分之(\d+(?:\.\d+)?)", r"\1%"),
        (r"(?<!\d)(\d+)分之(\d+)", r"\2/\1"),
        (r"(?:\b[Nn]egative |(?:^|(?<=is ))[Mm]inus |负|零下)(?=[\d\\])", "-"),
        (r"(?:√|根号|(?<![\\A-Za-z])sqrt) ?(\d+(?:\.\d+)?|[a-z]\b)", r"\\sqrt{\1}"),
        (r"(?:√|(?<![\\A-Za-z])sqrt) ?\(([^()]*)\)", r"\\sqrt{\1}"),
        (r"√", r"\\sqrt"),
        (rf"(?<![\\A-Za-z])({_FUNCTIONS})(?![A-Za-z])", r"\\\1"),
        (r"\\log_(\d+)", r"\\log_{\1}"),
        (r"(\\(?:sin|cos|tan|cot)) ?(?:(\d+)°|\((\d+)°\))", r"\1(\\frac{\2\3\\pi}{180})"),
        (r"(?<=[\w)])\*\*(?=[-\d(])(?<![^\x00-\x7f]\*\*)", "^"),
        (r"\^ ?(-?\d+(?:\.\d+)?)", r"^{\1}"),
        (r"(?<![\d.,(\[{])[1-9]\d{0,2}(?:[, ]\d{3})+(?![\d/]|,\d| ?[)\]])", lambda m: re.sub("[, ]", "", m[0])),
        (r"(?<![\d./^_])(\d+)(?: and | |又)(\d+) ?/ ?(\d+)(?![\d/]|\.\d)", r"\1\\frac{\2}{\3}"),
        (r"(?<=\d)(?: is | equals | ?等于 ?)(?=-?\d)", " = "),
        (r"\bthe \d{1,9}(?:st|nd|rd|th) (?=\w)", "the "),
        (rf"第\d{{1,9}}(?=[{HAN}]\D{{0,40}}\d)", "第"),
        (r"(?<=\bor )(?:zero|one|two|three|four|five|six|seven|eight|nine|ten)\b", "0.0"),
        (r"(或者?|还是)[零一二两三四五六七八九十]", r"\g<1>0.0"),
    ]
]
_WORD = re.compile(
    r"\\(?:begin|end)\{\w+\}(?:\{[lcr|]+\})?|\\[A-Za-z]+|"
    rf"([A-Za-z]+'(?:s|t|d|m|re|ve|ll)\b|[A-Za-z]{{2,}}|[{HAN}]+|;|\bI(?= [a-z])|(?<![-+*/=] )\b[Aa](?= \d))"
)
_VARIABLES = re.compile(r"xy|xz|yz|xyz|ab|ac|bc|abc|mn|pq")
_SUFFIXES = ("st", "nd", "rd", "th", "px")
_ENGLISH = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_CHINESE = ["", *"一二三四五六七八九"]
_NUMBER_WORDS = {word: str(n) for n, word in enumerate(f"{_ENGLISH} seventeen eighteen nineteen twenty".split())}
_NUMBER_WORDS |= {"零": "0", "两": "2"} | {
    f"{_CHINESE[n // 10] * (n >= 20)}{'十' * (n >= 10)}{_CHINESE[n % 10]}": str(n) for n in range(1, 100)
}
_BETWEEN_FORMULAS = re.compile(r",(?= ?[A-Za-z] ?=)|(?<=\d) (?=\d)")


def as_latex(text: str) -> str:
    """Normalises signs, spacing, thousands separators, magnitudes and mixed numbers. Words are kept."""
    text = re.sub(r"\s*\n\s*", ";", re.sub(r"[^\S\n]+", " ", normalise_unicode(text)).strip())
    text = text.translate(_TRANSLATION)
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)  # type: ignore[call-overload]
    text = with_magnitudes_written_out(text).strip(" ;").rstrip(". ")
    return spelled_number(text) or text


def spelled_number(text: str) -> str | None:
    """The digits, if the text is one small number written in words, such as `three`, `十二` or `两个`."""
    return _NUMBER_WORDS.get(text.lower().removesuffix("个"))


def formulas_and_words(text: str) -> tuple[list[str], list[str]]:
    """Returns the spans of mathematics that hold a number, and the words around them.

    A text without words is treated as mathematics, even if it holds no number.
    """
    pieces, words, start = [], [], 0
    for match in _WORD.finditer(text):
        if match[1] and not _is_product(match):
            pieces.append(text[start : match.start()])
            words.append(match[1])
            start = match.end()
    pieces.append(text[start:])
    if words:
        # The exponent of a unit, as in cm^2, is not a value.
        pieces = [_trimmed(re.sub(r"^ ?\^\{[23]\}", "", piece)) for piece in pieces]
    pieces = [part.strip() for piece in pieces for part in _BETWEEN_FORMULAS.split(piece)]
    formulas = [piece for piece in pieces if re.search(r"\d|\\pi|\\infty", piece)]
    return formulas or ([] if words else [text]), words


def _is_product(word: re.Match[str]) -> bool:
    """Whether a word is a product of variables, such as the letters in 2ab or in x + yz."""
    letters, text = word[1], word.string
    if not re.fullmatch("[A-Za-z]{2,3}", letters) or is_unit(letters) or letters in _SUFFIXES:
        return False
    before, after = text[max(0, word.start() - 2) : word.start()], text[word.end() : word.end() + 2]
    return bool(
        _VARIABLES.fullmatch(letters) or re.search(r"[\d{}^_]$|\+ ?$", before) or re.match(r" ?[+^_]", after)
    )


def _trimmed(piece: str) -> str:
    """Strips the punctuation of the surrounding sentence."""
    piece = (
        re.sub(r"^\.(?!\d)", "", piece.removeprefix("|").lstrip(" ,:*\"')=≈")).lstrip(" *").rstrip(" ,.:!?*\"'(-/")
    )
    if piece.count("(") + piece.count("[") != piece.count(")") + piece.count("]"):
        piece = piece.strip("() ")
    if piece.count("{") < piece.count("}"):
        piece = piece.removesuffix("}").rstrip(' "')
    return piece
