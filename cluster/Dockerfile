# docs/cluster.md has the command that builds it.
# Ray's image has what `ray up` and KubeRay expect. torch brings its own CUDA libraries.
FROM rayproject/ray:2.61.0-py311-cpu
# By these, NVIDIA's runtime adds the node's driver. Google's Kubernetes mounts it in that folder.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# Ray's image has no compiler, and torch.compile needs one: Triton builds its launchers in C.
RUN sudo apt-get update && sudo apt-get install --yes --no-install-recommends g++ \
    && sudo rm -rf /var/lib/apt/lists/*

COPY --chown=ray pyproject.toml constraints.txt README.md LICENSE keblm-ray/
COPY --chown=ray keblm_ray keblm-ray/keblm_ray
COPY --chown=ray jobs keblm-ray/jobs
RUN pip install --no-cache-dir --constraint keblm-ray/constraints.txt ./keblm-ray
