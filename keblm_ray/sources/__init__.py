"""Input formats. Each turns one kind of file into the same five Arrow tables."""

from typing import TYPE_CHECKING, Annotated, Union

from pydantic import Field

from keblm_ray.sources.base import Source
from keblm_ray.sources.hpoa import Hpoa
from keblm_ray.sources.obo import Obo
from keblm_ray.sources.pubmed import Pubmed

FORMATS: dict[str, type[Source]] = {"hpoa": Hpoa, "obo": Obo, "pubmed": Pubmed}

if TYPE_CHECKING:
    AnySource = Source
else:
    AnySource = Annotated[Union[*FORMATS.values()], Field(discriminator="format")]
