apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: ray
spec:
  rayVersion: 2.61.0
  enableInTreeAutoscaling: true
  autoscalerOptions:
    idleTimeoutSeconds: 300  # longer than the gaps between stages
    envFrom: [{ secretRef: { name: ray } }]
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # schedule no tasks on the head
    template:
      spec:
        restartPolicy: Never  # KubeRay replaces the pod
        securityContext: { runAsNonRoot: true }
        containers:
          - name: head
            image: hoplite
            envFrom: [{ secretRef: { name: ray } }]
            ports:
              - { name: gcs-server, containerPort: 6379 }
            resources:
              requests: { cpu: "1", memory: 4Gi }
              limits: { cpu: "2", memory: 4Gi }
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 4  # matches ray.parallel in hoplite.toml
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext: { runAsNonRoot: true }
          tolerations:
            - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
          containers:
            - name: worker
              image: hoplite
              env:  # not envFrom, which KubeRay does not pass on to the container that waits for the head
                - name: RAY_AUTH_TOKEN
                  valueFrom: { secretKeyRef: { name: ray, key: RAY_AUTH_TOKEN } }
              resources:
                requests: { cpu: "4", memory: 16Gi, ephemeral-storage: 50Gi }  # for its copy of the dataset
                limits: { cpu: "4", memory: 16Gi, nvidia.com/gpu: "1" }
