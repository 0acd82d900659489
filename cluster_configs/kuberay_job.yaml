# One training job on a cluster of its own: two GPU trainers and two CPU input nodes.
# Build and push the image (see Dockerfile), set its name and the entrypoint, then:
#   kubectl apply -f cluster_configs/kuberay_job.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: distinput-training
spec:
  entrypoint: python /home/ray/distinput/train.py
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        disable-usage-stats: "true"
      template:
        spec:
          containers:
            - name: head
              image: &image registry.example.com/distinput:latest
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: trainer
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: trainer
                image: *image
                resources:
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
      - groupName: input
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams:
          resources: '"{\"input\": 16}"'  # A shell takes off the outer quotes.
        template:
          spec:
            containers:
              - name: input
                image: *image
                resources:
                  limits: {cpu: "16", memory: 32Gi}
