"""Finds the answer in a reply. Every function here takes time linear in the length of the reply."""

import re
import unicodedata

from vlm_grpo.data.boxes import ANSWER_MARKERS, with_square_brackets

# Unicode normalisation of replies and labels.

HAN = "\u3400-\u9fff"

# NFKC alone would turn 3² into 32 and 1½ into 11/2.
_SUPERSCRIPT = re.compile("[⁰¹²³⁴-⁹⁺⁻ⁿ]+")
_SUBSCRIPT = re.compile("[₀-₉]+")
_FRACTION = re.compile(r"(?<=\d)(?=[¼-¾⅐-⅞])")
# Not handled by NFKC: minus signs, dashes, slashes, quotes, the Chinese full stop and invisible characters.
_REMAINING = str.maketrans("−–‐⁄∕‘’“”。", "---//''\"\".", "\u00ad\u200b\u200c\u200d\u2060\ufeff")


def normalise_unicode(text: str) -> str:
    """Applies NFKC, but keeps the value of superscripts, subscripts and fractions."""
    if text.isascii():
        return text
    text = _SUBSCRIPT.sub(r"_{\g<0>}", _SUPERSCRIPT.sub(r"^{\g<0>}", _FRACTION.sub(" ", text)))
    return unicodedata.normalize("NFKC", text.replace("º", "°")).translate(_REMAINING)


def comparable(text: str) -> str:
    """Removes differences of encoding, case and spacing. Spaces next to a Chinese character are dropped."""
    text = " ".join(normalise_unicode(text).casefold().split())
    return re.sub(f"(?<=[{HAN}]) | (?=[{HAN}])", "", text)


_DECORATION = " \t\n*_`'\"$.:()[]{}【】「」"
_LETTER = r"(?<![A-Za-z0-9'’\\-])[A-Z](?![A-Za-z0-9'’-])"
_LABELLED_OPTION = re.compile(rf"(?:^|[\s(*])([A-Z])(?:[.):](?=[\s*{HAN}]|$)|、(?=[{HAN}]))")
_CUE = re.compile(r"(?i:\b(?:answer|choose|select|pick|correct (?:option|choice))\b)|答案|正确选项|选择|选(?!项)")
_AFTER_CUE = re.compile(
    r"(?i:[\s:*(【\[]|is\b|would be\b|should be\b|option\b|choice\b|是|为|应该?|选项){0,12}"
    r"([A-Za-z])(?![A-Za-z0-9'’])"
)
_ALTERNATIVE = re.compile(
    r"(?i:[\s,/&()*、或者和与及也是]|还是|可能|or\b|and\b|maybe\b|possibly\b|perhaps\b){1,12}" + _LETTER
)
# "A dog ..." and "I think ..." are words, not choices.
_WORD = re.compile(r"(?:(?:^|(?<=[.!?] ))A|\bI) (?!is\b|or\b|and\b)(?=[a-z])")
_OR = re.compile(r"(?ai)\bor\b|或|还是")
_OR_LETTER = re.compile(r"(?:\bor (?:maybe |perhaps |possibly )?|(?:或者?|还是|也可能)[是选]? ?)\(?" + _LETTER)
_REJECTED = re.compile(
    rf"(?:(?:\b[Nn]ot|n't|\bexcept)(?: be| choose| pick)?(?: option)? |"
    rf"(?:不(?:应该?|可能|能|会|要)?(?:是|为|选择?)|[并而]?非|排除|除了) ?(?:选项)? ?)\(?{_LETTER}\)?|"
    rf"{_LETTER}\)?(?: is (?:wrong|incorrect|not\b)| isn't| ?(?:选?项)?是?(?:错|不对|不正确|不是|不符合))"
)
_WITH_REASON = re.compile(r"\s*([A-Z]),?(?: (?:since|because)\b| ?因为)")
_BETWEEN_LETTERS = re.compile(r"(?:[\s,;&、和与及]|\band\b)+")


def answer_blocks(text: str) -> list[str]:
    blocks, position = [], 0
    while (start := text.find("<answer>", position)) >= 0 and (end := text.find("</answer>", start)) >= 0:
        blocks.append(text[start + len("<answer>") : end].strip())
        position = end
    return blocks


def after_reasoning(text: str) -> str:
    """The text after the <think> block.

    If the block is never closed or nothing follows it, the result is empty, unless the reply has an answer block.
    """
    text = without_markers(text)
    _, closed, rest = text.rpartition("</think>")
    if closed and rest.strip():
        return rest
    return text if "</answer>" in text or not (closed or text.lstrip().startswith("<think>")) else ""


def given_answers(text: str) -> list[str]:
    """The answer blocks after the reasoning. The reasoning is skipped because it often quotes the tags.

    Blocks that are joined by `or` count as one empty answer.
    """
    text = after_reasoning(text)
    return [""] if re.search(r"</answer>\W{0,9}(?:or|或者?|还是)\W{0,9}<answer>", text) else answer_blocks(text)


def last_answer(text: str) -> str:
    """The last answer block. If there is none, all the text after the reasoning."""
    return (given_answers(text) or [after_reasoning(text).strip()])[-1]


def first_answer(text: str) -> str:
    return (given_answers(text) or [after_reasoning(text).strip()])[0]


def offers_alternatives(answer: str, truth: str = "") -> bool:
    """Use this only for short answers. In longer text, `or` does not always offer an alternative answer."""
    return bool(_OR.search(answer)) and not _OR.search(truth)


def clean(text: str) -> str:
    return comparable(last_answer(text)).rstrip(".")


def boxed_contents(text: str) -> list[str]:
    r"""The contents of every complete outermost \boxed{...}."""
    contents, depth, start = [], 0, 0
    for match in re.finditer(r"\\boxed\s?\{|\\[{}]|[{}]", text):
        token = match.group()
        if depth == 0:
            if token.startswith("\\boxed"):
                depth, start = 1, match.end()
        elif token not in ("\\{", "\\}"):
            depth += -1 if token == "}" else 1
            if depth == 0:
                contents.append(text[start : match.start()].strip())
    return contents


def labelled_choice(text: str) -> str | None:
    """The letter, if the text is only a single choice, such as `B`, `(b)` or `B. a dog`."""
    text = normalise_unicode(text)
    bare = text.strip(_DECORATION)
    if len(bare) == 1 and bare.isascii() and bare.isalpha():
        return bare.upper()
    options = list(_LABELLED_OPTION.finditer(text))
    if not options or text[: options[0].start()].strip(_DECORATION) or _OR_LETTER.search(text):
        return None
    # "B. John F. Kennedy" and "(B) Figure A." are each one choice. "A. cat B. dog" is a list of choices.
    lists_more = any(
        abs(ord(other[1]) - ord(options[0][1])) <= 3 and text[other.end() :].strip() for other in options[1:]
    )
    has_alternative = _ALTERNATIVE.match(text, options[0].end()) and not re.match(
        r" [A-Z] \w", text[options[0].end() :]
    )
    return None if lists_more or has_alternative else options[0][1]


def choice_letter(text: str) -> str | None:
    """The one letter that a reply chooses. A reply that names alternatives chooses none."""
    text = normalise_unicode(text)
    if boxes := boxed_contents(text):
        letters = {labelled_choice(re.sub(r"\\[a-z]+", "", box)) for box in boxes}
        return letters.pop() if len(letters) == 1 else None
    text = _REJECTED.sub("", text)
    if letter := labelled_choice(text):
        return letter
    if reasoned := _WITH_REASON.match(text):
        return reasoned[1]
    for cue in reversed(list(_CUE.finditer(text))):
        if match := _AFTER_CUE.match(text, cue.end()):
            following = text[match.end() : match.end() + 2]
            if match[1] in "aiI" and re.match(r" \w", following):
                continue
            return None if _ALTERNATIVE.match(_WORD.sub("", text[match.end() :])) else match[1].upper()
    candidates = set(re.findall(_LETTER, _WORD.sub("", text)))
    return candidates.pop() if len(candidates) == 1 else None


def listed_letters(text: str, joined: bool = False) -> str | None:
    """The letters, if the text is only a list of choices, such as `A, C and D`. `joined` also allows `ACD`."""
    parts = _BETWEEN_LETTERS.split(normalise_unicode(text).strip(_DECORATION))
    parts = [part.strip(_DECORATION) for part in parts]
    letters = "".join(parts)
    is_list = len(letters) == len(parts) or (joined and letters.isupper())
    return (
        letters
        if is_list and re.fullmatch("[A-Ja-j]{2,}", letters) and len(set(letters)) == len(letters)
        else None
    )


def chosen_letters(text: str) -> str | None:
    """The letters that a reply chooses, in the reply's order. A reply that names alternatives chooses none."""
    text = normalise_unicode(text)
    if boxes := boxed_contents(text):
        text = re.sub(r"\\[a-z]+", "", ", ".join(boxes))
    text = _REJECTED.sub("", text)
    if _OR_LETTER.search(text):
        return None
    text = _CUE.split(text)[-1]
    if listed := listed_letters(re.sub(r"^(?:[\s:是为]|is\b)+", "", text), joined=True):
        return listed.upper()
    return "".join(dict.fromkeys(re.findall(_LETTER, _WORD.sub("", text)))) or None


# GLM writes <|begin_of_box|> and <|end_of_box|> around its final answer.
# Graders read the text between them.

_OPEN, _CLOSE = ANSWER_MARKERS


def without_markers(text: str) -> str:
    return text.replace(_OPEN, "").replace(_CLOSE, "")


def with_marked_answer(text: str, is_box: bool = False) -> str:
    """Reduces the reply's answer to its marked part: `It is <marker>3<marker>.` becomes `3`.

    The reasoning and the tags are kept. If the reply marks several different answers, only the markers are
    removed.
    """
    if _OPEN not in text:
        return text
    reasoning, closing, rest = text.rpartition("</think>")
    before, opening, answer = rest.rpartition("<answer>")
    answer, ending, after = answer.partition("</answer>")
    marked = {part.partition(_CLOSE)[0].strip() for part in answer.split(_OPEN)[1:] if _CLOSE in part}
    answer = marked.pop() if len(marked) == 1 else answer
    answer = with_square_brackets(answer) if is_box else answer
    return without_markers("".join([reasoning, closing, before, opening, answer, ending, after]))
