# A head and 0 to 4 GPU workers on Kubernetes, with the KubeRay operator installed. Fill in the image, then:
#   ray get-auth-token --generate >/dev/null
#   kubectl create secret generic raysweep-token --from-file=auth_token="$HOME/.ray/auth_token"
#   kubectl create secret generic raysweep-s3 --from-env-file=FILE     with the AWS_* variables
#   kubectl apply -f scripts/cluster/kuberay.yaml
#   kubectl port-forward service/raysweep-head-svc 8265
#   raysweep submit vit_snacks --address http://127.0.0.1:8265 --out s3://BUCKET/snacks
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: raysweep
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 300
    env: &token
      - name: RAY_AUTH_MODE
        value: token
      - name: RAY_AUTH_TOKEN
        valueFrom:
          secretKeyRef: { name: raysweep-token, key: auth_token }
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # The head runs the driver and holds the source cache, but runs no trials.
      num-gpus: "0" # On a GPU node, the image's NVIDIA_VISIBLE_DEVICES exposes GPUs that the head did not request.
      disable-usage-stats: "true"
    template:
      spec:
        containers:
          - name: head
            image: &image REGISTRY/raysweep # Built from the Dockerfile in this directory.
            env: *token
            envFrom: &s3
              - secretRef: { name: raysweep-s3 }
            resources:
              limits: { cpu: "4", memory: 16Gi }
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: worker
              image: *image
              env: *token
              envFrom: *s3
              resources:
                limits: { cpu: "8", memory: 32Gi, nvidia.com/gpu: "1" }
