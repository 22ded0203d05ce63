"""Ray: the connection, its capacity, worker groups and tasks."""
