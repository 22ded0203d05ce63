"""XML of any size, as the children of its root. Nothing is loaded that a file refers to."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from lxml import etree

from keblm_ray.errors import InputError
from keblm_ray.reading.files import InputFile

Element: TypeAlias = etree._Element

BLOCK = 64 << 10
MAX_ELEMENT = 32 << 20
"""Bytes. A citation with five thousand authors has a few million."""
_MORE_DOCUMENTS = (etree.ErrorTypes.ERR_DOCUMENT_END, etree.ErrorTypes.ERR_RESERVED_XML_NAME)


def children(
    file: InputFile, roots: Sequence[str], called: str, entities: bool = False
) -> Iterator[Element]:
    """Each is whole, and is forgotten once the next is asked for.

    `called` is what the file should be. With `entities`, those that it defines are expanded.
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
    root, pending, line = None, 0, 0
    try:
        with file.open() as stream:
            while block := stream.read(BLOCK):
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
                    raise file.error(
                        f"is not {called}: it has an element of over {MAX_ELEMENT >> 20} MB"
                    )
        whole = parser.close()
    except etree.XMLSyntaxError as error:
        has_begun = root is not None or any(parser.read_events())
        raise _malformed(file, error, has_begun) from None
    except OSError as error:
        raise file.error(f"cannot be read past line {line}: {error}") from None
    if whole.tag not in roots:
        names = ", ".join(etree.QName(each).localname for each in roots)
        raise file.error(f"is not {called}: its root is none of {names}")
    yield from whole


def _malformed(file: InputFile, error: etree.XMLSyntaxError, has_begun: bool) -> InputError:
    """lxml's own message may quote the text."""
    if has_begun and error.code in _MORE_DOCUMENTS:
        problem = "the file holds several XML documents, or text after one. Give each a file"
    elif error.code == etree.ErrorTypes.ERR_INVALID_ENCODING:
        problem = "this is not in the encoding that the first line declares, by default UTF-8"
    else:
        problem = "the XML is malformed, cut short, nested over 256 deep, or has a text of 10 MB"
    return file.line_error(max(error.lineno or 0, 1), problem)
