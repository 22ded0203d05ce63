"""Input formats. Each turns one kind of file into the same Arrow tables."""

from typing import TYPE_CHECKING, Annotated, Union

from pydantic import Field

from keblm_ray.sources.base import Source
from keblm_ray.sources.chebi20 import Chebi20
from keblm_ray.sources.ctd import Ctd
from keblm_ray.sources.hpoa import Hpoa
from keblm_ray.sources.icd10cm import Icd10cm
from keblm_ray.sources.mimic import MimicNotes
from keblm_ray.sources.msi import Msi
from keblm_ray.sources.obo import Obo
from keblm_ray.sources.omop import Omop
from keblm_ray.sources.pubmed import Pubmed
from keblm_ray.sources.snomed import Snomed
from keblm_ray.sources.table import Table
from keblm_ray.sources.text import Text
from keblm_ray.sources.umls import Umls

FORMATS: dict[str, type[Source]] = {
    kind.model_fields["format"].default: kind
    for kind in (
        *(Chebi20, Ctd, Hpoa, Icd10cm, MimicNotes, Msi, Obo),
        *(Omop, Pubmed, Snomed, Table, Text, Umls),
    )
}

if TYPE_CHECKING:
    AnySource = Source
else:
    AnySource = Annotated[Union[*FORMATS.values()], Field(discriminator="format")]
