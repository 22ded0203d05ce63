# From the repository's root:  docker build -f cluster/Dockerfile -t YOUR_REGISTRY/keblm-ray:0.1.0 .
# Ray's GPU image has what `ray up` and KubeRay expect, and the CUDA toolkit that DeepSpeed looks for.
FROM rayproject/ray:2.61.0-py311-gpu

COPY --chown=ray pyproject.toml constraints.txt README.md LICENSE keblm-ray/
COPY --chown=ray keblm_ray keblm-ray/keblm_ray
COPY --chown=ray jobs keblm-ray/jobs
RUN pip install --no-cache-dir --constraint keblm-ray/constraints.txt ./keblm-ray
