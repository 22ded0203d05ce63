"""Writes `report.html`, one page that needs no network, from a stored folder alone."""
