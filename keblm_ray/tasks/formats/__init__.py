"""One file for each layout of labelled data. No error quotes a text: it may be clinical."""

from keblm_ray.tasks.formats import bioc, brat, pubtator

DOCUMENTS = {
    "bioc": bioc.read_documents,
    "brat": brat.read_documents,
    "pubtator": pubtator.read_documents,
}
"""The formats whose mentions stand in their texts. Linking and tagging both read them."""
