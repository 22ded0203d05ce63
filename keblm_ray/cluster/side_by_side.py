from keblm_ray.cluster.parallel import run_parallel


def side_by_side(cluster, jobs, data, at_once, use_gpu=True):  # type: ignore  # transitional
    options = cluster.model_task_options(at_once, use_gpu)
    run_parallel(list(jobs.values()), data, labels=list(jobs), **options)
