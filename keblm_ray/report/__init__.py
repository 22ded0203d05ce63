"""`report.html`: one page that needs no network, made from a run's folder alone."""
