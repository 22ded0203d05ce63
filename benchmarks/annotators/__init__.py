"""Compares `keblm annotate` with MedCAT, Gilda and FastHPOCR, from raw documents to ids."""
