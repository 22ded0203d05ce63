"""Plain text from text with markup, in which 10⁹ does not become 109."""

import html
import html.entities
import re

from keblm_ray.reading.xml_files import Element

# By name, because definitions also compare: "a level <5 or >10", "T<B and B>C".
_INLINE = "a|b|i|u|em|strong|span|font|small|abbr|cite|code"
_BLOCKS = "p|br|hr|ul|ol|li|dl|dt|dd|h[1-6]|div|table|tbody|thead|tr|td|th|img|blockquote"
_ATTRIBUTES = r"""(?:\s+[\w:-]++\s*=\s*(?:"[^"]*"|'[^']*'|[^\s<>]++))*+"""
_TAG = re.compile(rf"<(/?)(?:{_INLINE}|({_BLOCKS})|(su[bp])){_ATTRIBUTES}\s*/?>", re.IGNORECASE)
_ENTITY = re.compile(r"&(#?\w{1,32};)")

# Control characters, which XML cannot hold, stand around raised and lowered text for a while.
UP, DOWN, BACK = "\x01", "\x02", "\x03"
_OPENS = {"sup": UP, "sub": DOWN}
_SECOND_CHILD = {"msup": UP, "msub": DOWN, "msubsup": DOWN}
_SCRIPT = re.compile(f"([{UP}{DOWN}])([^{UP}{DOWN}{BACK}]*+){BACK}")
_SPLIT_POWER = re.compile(rf"({UP}\s*[-−–+]\s*){BACK}\s*{UP}")
_SPACED_TEN = re.compile(rf"\b10\s+(?={UP}\s*[-−–+]?\s*\d)")
_NO_MARKS = dict.fromkeys(map(ord, UP + DOWN + BACK))


def text_of(element: Element) -> str:
    """With the text inside inline markup and MathML, and single spaces."""
    return _plain(_marked(element)) if len(element) else " ".join((element.text or "").split())


def strip_html(text: str) -> str:
    def mark(tag: re.Match[str]) -> str:
        closes, block, script = tag.groups()
        return " " if block else "" if not script else BACK if closes else _OPENS[script.lower()]

    def character(entity: re.Match[str]) -> str:
        is_known = entity[1].startswith("#") or entity[1] in html.entities.html5
        return html.unescape(entity[0]) if is_known else entity[0]

    return _plain(_ENTITY.sub(character, _TAG.sub(mark, text)))


def _marked(element: Element) -> str:
    tag, inner = element.tag.rpartition("}")[2], list(map(_marked, element))
    if tag == "mfrac" and len(inner) == 2:
        return "/".join(each.strip() for each in inner)
    if tag in _SECOND_CHILD and len(inner) > 1:
        base, *scripts = ("".join(each.split()) for each in inner)
        opens = _SECOND_CHILD[tag], UP
        return base + "".join(f"{o}{x}{BACK}" for o, x in zip(opens, scripts, strict=False))
    tails = (child.tail or "" for child in element)
    text = (element.text or "") + "".join(map(str.__add__, inner, tails))
    return f"{_OPENS[tag]}{text}{BACK}" if tag in _OPENS else text


def _plain(marked: str) -> str:
    if BACK in marked:
        marked = _SPACED_TEN.sub("10", _SPLIT_POWER.sub(r"\1", marked))
        marked = _SCRIPT.sub(_on_the_line, marked)
    return " ".join(marked.translate(_NO_MARKS).split())


def _on_the_line(script: re.Match[str]) -> str:
    """Only next to a digit does it need a sign: m2, H2O and CD4+ are how people type those."""
    way, text = script.groups()
    before = script.string[max(0, script.start() - 2) : script.start()].rstrip(BACK)[-1:]
    after = script.string[script.end() : script.end() + 1]
    if text[-1:].isdigit() and after.isdigit():
        text += " "
    if not before.isdigit():
        return text
    if way == DOWN:
        return f"_{text}" if text[:1].isdigit() else text
    is_power = any(map(str.isalnum, text)) and text.strip() not in ("st", "nd", "rd", "th", "o")
    return f"^{text.lstrip()}" if is_power else text
