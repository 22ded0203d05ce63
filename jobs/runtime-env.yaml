# For `ray job submit --runtime-env`, from the repository's root. The job takes this checkout's code
# and recipes. The libraries are in the image, and data and results go by URI.
working_dir: .
excludes: [/data, /runs, /tests, /benchmarks, /docs]
env_vars:
  PYTHONUNBUFFERED: "1"
  RAY_JOB_STOP_WAIT_TIME_S: "100" # A stopped driver stores checkpoints and its log, and gives up its lease.
