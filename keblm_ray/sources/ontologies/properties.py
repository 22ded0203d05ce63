from keblm_ray.sources.ontologies.owl import OBO as OBO  # noqa: F401  # forward
from keblm_ray.sources.ontologies.owl import OBO_IN_OWL as OBO_IN_OWL  # noqa: F401  # forward
from keblm_ray.sources.ontologies.owl import OWL as OWL  # noqa: F401  # forward
from keblm_ray.sources.ontologies.owl import RDF as RDF  # noqa: F401  # forward
from keblm_ray.sources.ontologies.owl import RDFS as RDFS  # noqa: F401  # forward
