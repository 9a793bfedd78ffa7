"""Finding the answer in a reply. Everything here is linear in the reply's length."""

import re

_DECORATION = " \t\n*_`'\"$.:()[]{}（）。"
_LETTER = r"(?<![A-Za-z0-9'’\\-])[A-Z](?![A-Za-z0-9'’-])"
_LABELLED_OPTION = re.compile(r"(?:^|[\s(（*])([A-Z])[.):：）](?=[\s*]|$)")
_CUE = re.compile(r"(?i:\b(?:answer|choose|select|pick|correct (?:option|choice))\b)|答案|选择|应选")
_AFTER_CUE = re.compile(
    r"(?i:[\s:：*(（\[]|is\b|would be\b|should be\b|option\b|choice\b|是|为){0,12}([A-Za-z])(?![A-Za-z0-9'’])"
)
_ALTERNATIVE = re.compile(r"(?i:[\s,/&()（）*、或和]|or\b|and\b|maybe\b|possibly\b|perhaps\b){1,12}" + _LETTER)
# "A dog ..." and "I think ..." are words, not choices.
_WORD = re.compile(r"(?:(?:^|(?<=[.!?] ))A|\bI) (?!is\b|or\b|and\b)(?=[a-z])")


def answer_blocks(text: str) -> list[str]:
    blocks, position = [], 0
    while (start := text.find("<answer>", position)) >= 0 and (end := text.find("</answer>", start)) >= 0:
        blocks.append(text[start + len("<answer>") : end].strip())
        position = end
    return blocks


def last_answer(text: str) -> str:
    """The last answer block, else the whole text."""
    return (answer_blocks(text) or [text.strip()])[-1]


def first_answer(text: str) -> str:
    return (answer_blocks(text) or [text.strip()])[0]


def clean(text: str) -> str:
    return (
        last_answer(text).replace("\r\n", " ").replace("\n", " ").replace("\xa0", " ").strip().rstrip(".").lower()
    )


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
    """The letter of a text that is a choice and no more: `B`, `(b)`, `B. a dog`."""
    bare = text.strip(_DECORATION)
    if len(bare) == 1 and bare.isascii() and bare.isalpha():
        return bare.upper()
    options = list(_LABELLED_OPTION.finditer(text))
    if len(options) == 1 and not text[: options[0].start()].strip(_DECORATION):
        return (
            None
            if _ALTERNATIVE.match(text, options[0].end()) and options[0].group().endswith(")")
            else options[0][1]
        )
    return None


def choice_letter(text: str) -> str | None:
    """The one letter that a reply chooses. A reply that names alternatives chooses none."""
    if boxes := boxed_contents(text):
        letters = {labelled_choice(re.sub(r"\\[a-z]+", "", box)) for box in boxes}
        return letters.pop() if len(letters) == 1 else None
    if letter := labelled_choice(text):
        return letter
    for cue in reversed(list(_CUE.finditer(text))):
        if match := _AFTER_CUE.match(text, cue.end()):
            following = text[match.end() : match.end() + 2]
            if match[1] in "aiI" and re.match(r" \w", following):
                continue
            return None if _ALTERNATIVE.match(_WORD.sub("", text[match.end() :])) else match[1].upper()
    candidates = set(re.findall(_LETTER, _WORD.sub("", text)))
    return candidates.pop() if len(candidates) == 1 else None
