"""Unicode normalisation of replies and labels."""

import re
import unicodedata

HAN = "\u3400-\u9fff"

# NFKC alone would turn 3² into 32 and 1½ into 11/2.
_SUPERSCRIPT = re.compile("[⁰¹²³⁴-⁹⁺⁻ⁿ]+")
_SUBSCRIPT = re.compile("[₀-₉]+")
_FRACTION = re.compile(r"(?<=\d)(?=[¼-¾⅐-⅞])")
# What NFKC leaves: minus signs and dashes, slashes, quotes, the Chinese full stop, and invisible characters.
_REMAINING = str.maketrans("−–‐⁄∕‘’“”。", "---//''\"\".", "\u00ad\u200b\u200c\u200d\u2060\ufeff")


def normalise_unicode(text: str) -> str:
    """NFKC, with powers, indices and fractions keeping their value."""
    if text.isascii():
        return text
    text = _SUBSCRIPT.sub(r"_{\g<0>}", _SUPERSCRIPT.sub(r"^{\g<0>}", _FRACTION.sub(" ", text)))
    return unicodedata.normalize("NFKC", text.replace("º", "°")).translate(_REMAINING)


def comparable(text: str) -> str:
    """Without differences of encoding, case or spacing. A space beside a Chinese character means nothing."""
    text = " ".join(normalise_unicode(text).casefold().split())
    return re.sub(f"(?<=[{HAN}]) | (?=[{HAN}])", "", text)
