"""Streams XML of any size, and turns text with XML or HTML markup into plain text.

Nothing that a file refers to is loaded. After a digit, raised and lowered text gets a sign, so that
10⁹ reads `10^9` and not 109. Elsewhere it is written as people type it: `m2`, `H2O` and `CD4+`.
"""

import html
import html.entities
import re
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from lxml import etree

from keblm_ray.sources.reading.files import InputFile

Element: TypeAlias = etree._Element

MAX_ELEMENT = 32 << 20
"""A child of the root may have this many bytes. A citation with 5,000 authors has a few MB."""
_MORE_DOCUMENTS = (etree.ErrorTypes.ERR_DOCUMENT_END, etree.ErrorTypes.ERR_RESERVED_XML_NAME)

# Tags are known by name, because definitions also compare: "a level <5 or >10", "T<B and B>C".
_INLINE = "a|b|i|u|em|strong|span|font|small|abbr|cite|code"
_BLOCKS = "p|br|hr|ul|ol|li|dl|dt|dd|h[1-6]|div|table|tbody|thead|tr|td|th|img|blockquote"
_ATTRIBUTES = r"""(?:\s+[\w:-]++\s*=\s*(?:"[^"]*"|'[^']*'|[^\s<>]++))*+"""
_TAG = re.compile(rf"<(/?)(?:{_INLINE}|({_BLOCKS})|(su[bp])){_ATTRIBUTES}\s*/?>", re.IGNORECASE)
_ENTITY = re.compile(r"&(#?\w{1,32};)")

# Control characters, which XML cannot hold, stand around raised and lowered text for a while.
_UP, _DOWN, _BACK = "\x01", "\x02", "\x03"
_OPENS = {"sup": _UP, "sub": _DOWN}
_SECOND_CHILD = {"msup": _UP, "msub": _DOWN, "msubsup": _DOWN}
_SCRIPT = re.compile(f"([{_UP}{_DOWN}])([^{_UP}{_DOWN}{_BACK}]*+){_BACK}")
_SPLIT_POWER = re.compile(rf"({_UP}\s*[-−–+]\s*){_BACK}\s*{_UP}")
_SPACED_TEN = re.compile(rf"\b10\s+(?={_UP}\s*[-−–+]?\s*\d)")
_NO_MARKS = dict.fromkeys(map(ord, _UP + _DOWN + _BACK))


def stream_children(
    file: InputFile, roots: Sequence[str], expected: str, advice: str = "", entities: bool = False
) -> Iterator[Element]:
    """Yields each child of the root whole, and forgets it when the next is asked for.

    The error for another kind of file says that it is not `expected`, and ends with `advice`. With
    `entities`, those that the file itself defines are expanded.
    """
    # Not `collect_ids=False`: with it, lxml 6.2 loads the DTD whatever `load_dtd` says.
    parser = etree.XMLPullParser(
        events=["start"],
        tag=roots,
        load_dtd=False,
        resolve_entities="internal" if entities else False,
        no_network=True,
        remove_comments=True,
        remove_pis=True,
    )
    root, pending, line, advice = None, 0, 0, advice and f". {advice}"
    try:
        with file.open() as stream:
            while block := stream.read(64 << 10):
                parser.feed(block)
                pending += len(block)
                for _, element in parser.read_events():
                    root = element if element.getparent() is None else root
                for child in [] if root is None else root[:-1]:  # The last may be unfinished.
                    pending, line = 0, child.sourceline
                    yield child
                    child.clear()
                    child.getparent().remove(child)
                if pending > MAX_ELEMENT:
                    problem = f"it has an element of over {MAX_ELEMENT >> 20} MB"
                    raise file.error(f"is not {expected}: {problem}{advice}")
        whole = parser.close()
    except etree.XMLSyntaxError as error:
        has_begun = root is not None or any(parser.read_events())
        problem = _syntax_problem(error, has_begun) + ("" if has_begun else advice)
        raise file.line_error(max(error.lineno or 0, 1), problem) from None
    except OSError as error:
        raise file.read_error(error, line) from None
    if whole.tag not in roots:
        names = ", ".join(etree.QName(tag).localname for tag in roots)
        raise file.error(f"is not {expected}: its root is none of {names}{advice}")
    yield from whole


def _syntax_problem(error: etree.XMLSyntaxError, has_begun: bool) -> str:
    """Words an error anew, since lxml's message may quote the text."""
    if has_begun and error.code in _MORE_DOCUMENTS:
        return "the file holds several XML documents, or text after one. Give each a file"
    if error.code == etree.ErrorTypes.ERR_INVALID_ENCODING:
        return "this is not in the encoding that the first line declares, by default UTF-8"
    return "the XML is malformed, cut short, nested over 256 deep, or has a text of 10 MB"


def element_text(element: Element) -> str:
    """Returns an element's text with single spaces, and with that in inline markup and MathML."""
    if not len(element):
        return " ".join((element.text or "").split())
    return _resolve_marks(_marked_text(element))


def strip_html(text: str) -> str:
    def mark(tag: re.Match[str]) -> str:
        closes, block, script = tag.groups()
        return " " if block else "" if not script else _BACK if closes else _OPENS[script.lower()]

    def character(entity: re.Match[str]) -> str:
        is_known = entity[1].startswith("#") or entity[1] in html.entities.html5
        return html.unescape(entity[0]) if is_known else entity[0]

    return _resolve_marks(_ENTITY.sub(character, _TAG.sub(mark, text)))


def _marked_text(element: Element) -> str:
    tag, inner = element.tag.rpartition("}")[2], list(map(_marked_text, element))
    if tag == "mfrac" and len(inner) == 2:
        return "/".join(map(str.strip, inner))
    if tag in _SECOND_CHILD and len(inner) > 1:
        base, *scripts = ("".join(part.split()) for part in inner)
        marked = zip((_SECOND_CHILD[tag], _UP), scripts, strict=False)
        return base + "".join(f"{mark}{script}{_BACK}" for mark, script in marked)
    tails = (child.tail or "" for child in element)
    text = (element.text or "") + "".join(map(str.__add__, inner, tails))
    return f"{_OPENS[tag]}{text}{_BACK}" if tag in _OPENS else text


def _resolve_marks(marked: str) -> str:
    if _BACK in marked:
        marked = _SPACED_TEN.sub("10", _SPLIT_POWER.sub(r"\1", marked))
        marked = _SCRIPT.sub(_flatten_script, marked)
    return " ".join(marked.translate(_NO_MARKS).split())


def _flatten_script(script: re.Match[str]) -> str:
    direction, text = script.groups()
    before = script.string[max(0, script.start() - 2) : script.start()].rstrip(_BACK)[-1:]
    after = script.string[script.end() : script.end() + 1]
    if text[-1:].isdigit() and after.isdigit():
        text += " "
    if not before.isdigit():
        return text
    if direction == _DOWN:
        return f"_{text}" if text[:1].isdigit() else text
    is_power = any(map(str.isalnum, text)) and text.strip() not in ("st", "nd", "rd", "th", "o")
    return f"^{text.lstrip()}" if is_power else text
