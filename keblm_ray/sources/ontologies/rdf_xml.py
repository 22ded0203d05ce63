"""RDF/XML as nodes with properties, one top-level element at a time.

rdflib holds the whole graph in memory. pyoxigraph 0.5 streams, but takes a file that was cut short
for a whole one, and refuses CDATA. So lxml reads the XML, and the tests compare us with rdflib.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import urljoin

from keblm_ray.reading.files import InputFile
from keblm_ray.reading.xml_files import Element, children
from keblm_ray.sources.ontologies.properties import RDF

_ABOUT, _ID, _NODE_ID, _RESOURCE, _PARSE_TYPE = (
    f"{{{RDF}}}{name}" for name in ("about", "ID", "nodeID", "resource", "parseType")
)
_XML = "{http://www.w3.org/XML/1998/namespace}"
_LANGUAGE, TYPE = f"{_XML}lang", f"{RDF}type"


class Literal(NamedTuple):
    text: str
    language: str


@dataclass(slots=True)
class Node:
    id: str
    """An IRI, or `_:` and a name that holds within the file, or nothing."""
    properties: list[tuple[str, "Node | Literal"]] = field(default_factory=list)

    @property
    def has_iri(self) -> bool:
        return bool(self.id) and not self.id.startswith("_:")

    def all(self, property: str) -> list[str]:
        """The ids or the texts of its values."""
        own = (value for name, value in self.properties if name == property)
        return [value.id if isinstance(value, Node) else value.text for value in own]

    def first(self, property: str) -> str:
        for name, value in self.properties:
            if name == property:
                return value.id if isinstance(value, Node) else value.text
        return ""


def read_nodes(file: InputFile) -> Iterator[Node]:
    """Each that has properties, also where it is written within another."""
    for element in children(file, [f"{{{RDF}}}RDF"], "an ontology in RDF/XML", entities=True):
        found: list[Node] = []
        try:
            _node(element, element.getparent().get(_LANGUAGE, ""), found)
        except ValueError:
            raise file.line_error(element.sourceline, "an IRI is malformed") from None
        yield from (node for node in found if node.properties)


def _node(element: Element, language: str, found: list[Node]) -> Node:
    node = Node(_id(element, element.get(_ABOUT), element.get(_NODE_ID)))
    if not node.id and (name := element.get(_ID)):
        node.id = _absolute(element, f"#{name}")
    if (type := _iri(element.tag)) != f"{RDF}Description":
        node.properties.append((TYPE, Node(type)))
    return _filled(node, element, language, found)


def _filled(node: Node, element: Element, language: str, found: list[Node]) -> Node:
    found.append(node)
    language = element.get(_LANGUAGE, language)
    for name, text in element.items():
        if not name.startswith((f"{{{RDF}}}", _XML)):
            node.properties.append((_iri(name), Literal(text, language)))
    for child in element.iterchildren("*"):
        node.properties.append((_iri(child.tag), _value(child, language, found)))
    return node


def _value(property: Element, language: str, found: list[Node]) -> Node | Literal:
    attributes = dict(property.items())  # Asking lxml for each one takes twice as long.
    parse_type, language = attributes.get(_PARSE_TYPE), attributes.get(_LANGUAGE, language)
    if parse_type is None and not len(property):
        id = _id(property, attributes.get(_RESOURCE), attributes.get(_NODE_ID))
        return Node(id) if id else Literal(property.text or "", language)
    if parse_type == "Resource":
        return _filled(Node(""), property, language, found)
    if parse_type not in (None, "Collection"):
        return Literal("".join(property.itertext()), language)
    nodes = [_node(child, language, found) for child in property.iterchildren("*")]
    return nodes[0] if parse_type is None and nodes else Node("")


def _id(element: Element, iri: str | None, name: str | None) -> str:
    if iri is not None:
        return iri if ":" in iri.partition("#")[0] else _absolute(element, iri)
    return f"_:{name}" if name else ""


def _absolute(element: Element, relative: str) -> str:
    """Without an `xml:base`, it stays relative: the file's place is no part of an id."""
    bases = [each.get(f"{_XML}base") for each in (element, *element.iterancestors())]
    base = next(filter(None, bases), "")
    return base.partition("#")[0] + relative if relative[:1] in "#" else urljoin(base, relative)


@lru_cache(maxsize=4096)
def _iri(tag: str) -> str:
    return tag.removeprefix("{").replace("}", "", 1)
