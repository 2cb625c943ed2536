# One run on Kubernetes, with KubeRay 1.6 or newer. The cluster is created for the job and deleted afterward.
# GPU nodes need NVIDIA driver 580 or newer, because the pinned torch is built for CUDA 13.
# Edit the lines marked EDIT, and `kubectl apply -f` this file. docs/clusters.md has the steps.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: mcbert
spec:
  entrypoint: python -m mcbert_ray run paper storage=s3://my-bucket/runs # EDIT
  backoffLimit: 3 # after a head failure, a new cluster resumes from the storage
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "6"} # of 8: corpus preparation must leave cores for Ray and the driver
      template:
        spec:
          serviceAccountName: &account mcbert # EDIT: an account with access to only this bucket
          containers:
            - name: head
              image: &image registry.example.com/mcbert-ray:0.1.0 # EDIT: built from ./Dockerfile
              resources:
                limits: {cpu: "8", memory: 32Gi}
              env: &environment
                - {name: MCBERT_MAX_GPUS, value: "8"} # EDIT: maxReplicas times a worker's GPUs
                # environment.sh explains these settings.
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: RAY_USAGE_STATS_REPORT_URL, value: "disabled://"}
                - {name: RAY_health_check_period_ms, value: "1000"}
                - {name: RAY_health_check_timeout_ms, value: "2000"}
                - {name: RAY_health_check_failure_threshold, value: "4"}
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "630"}
                # The drain timeout of an evicted pod. A drain triggers a pre-training save.
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "90"}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 2 # EDIT
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: *account
            terminationGracePeriodSeconds: 100
            nodeSelector: {karpenter.sh/capacity-type: spot} # EDIT: the label of your spot nodes
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                resources:
                  limits: {cpu: "32", memory: 128Gi, nvidia.com/gpu: "4"} # EDIT: to fit one machine
                env: *environment
