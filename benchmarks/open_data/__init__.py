"""Gets and prepares the open data of the recipes and tasks in `jobs/`. `make data` runs it."""
