"""Sends a run's curves, settings and final scores to MLflow or Weights & Biases.

The driver only writes a record of what to send (`record.py`). Each tracker has a process of its own
(`__main__.py`), which reads that record and the stages' curves, and which the driver starts and
ends (`processes.py`). So nothing that trains imports a tracker's library, or waits for its server.
"""
