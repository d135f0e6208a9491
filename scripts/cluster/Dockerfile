# The image for the cluster launcher and KubeRay. From the repository's root:
#   docker build -f scripts/cluster/Dockerfile -t REGISTRY/raysweep . && docker push REGISTRY/raysweep
FROM rayproject/ray:2.61.0-py311
# The base image has no CUDA: torch brings its libraries, and these make NVIDIA's container runtime mount the driver.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --chown=ray pyproject.toml README.md LICENSE /tmp/source/
COPY --chown=ray raysweep /tmp/source/raysweep
RUN pip install --no-cache-dir /tmp/source boto3
