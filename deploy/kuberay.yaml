# A sweep as a RayJob, for KubeRay 1.6 or later. It has not been run on Kubernetes.
#
# Replace YOUR_IMAGE with an image that has Episweep, ray[default], and your task and sweep in /project.
# The namespace needs a Secret named provider-keys and a PersistentVolumeClaim named runs.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: sweep
spec:
  entrypoint: episweep run /project/sweep.yaml engine=ray engine.workers=6 out=/runs/first
  # Each retry gets a new cluster, where the same command goes on with the run.
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    # The version in your image. KubeRay makes a token only if it has both this and authOptions.
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
    headGroupSpec:
      # The head's CPUs are left to the driver.
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          # This lets an image that does not run as root write to the volume.
          securityContext:
            fsGroup: 100
          containers:
            - name: head
              image: YOUR_IMAGE
              # KubeRay runs this before Ray, which probes cloud metadata addresses unless the file exists.
              args: ["echo {} > ~/ray_bootstrap_config.yaml"]
              env:
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                # Ray posts one report even so.
                - {name: RAY_USAGE_STATS_REPORT_URL, value: "http://127.0.0.1:9"}
              envFrom:
                - secretRef: {name: provider-keys}
              resources:
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: runs, mountPath: /runs}
          volumes:
            - name: runs
              persistentVolumeClaim: {claimName: runs}
    workerGroupSpecs:
      - groupName: workers
        replicas: 0
        minReplicas: 0
        maxReplicas: 3
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: YOUR_IMAGE
                # Ray takes a node's CPUs from this limit.
                resources:
                  limits: {cpu: "2", memory: 4Gi}
