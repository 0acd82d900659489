# The image for kuberay_job.yaml. From the root of the checkout:
#   docker build -f cluster_configs/Dockerfile -t registry.example.com/distinput:latest .
FROM rayproject/ray:2.61.0-py314-gpu
COPY --chown=ray . /home/ray/distinput
# Add your training framework and your script here.
RUN pip install --no-cache-dir /home/ray/distinput
WORKDIR /home/ray/distinput
