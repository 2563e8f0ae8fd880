apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: provider
spec:
  serviceName: provider
  replicas: 1  # a workspace supports only one provider process
  selector:
    matchLabels: { app: provider }
  template:
    metadata:
      labels: { app: provider }
    spec:
      automountServiceAccountToken: false
      shareProcessNamespace: true  # so that the pod's first process reaps orphans
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch  # otherwise each start would make the keys group-readable
      containers:
        - name: hoplite
          image: hoplite
          command: [sh, -c, "cp --no-clobber /settings/hoplite.toml /workspace/; exec hoplite up"]
          envFrom:
            - secretRef: { name: ray }
            - secretRef: { name: provider }
          ports:
            - { name: prefect, containerPort: 4200 }
            - { name: metrics, containerPort: 9464 }
          readinessProbe:
            httpGet: { path: /api/health, port: prefect }
          resources:
            requests: { cpu: "2", memory: 8Gi }  # the ingest and clean stages run here
          volumeMounts:
            - { name: workspace, mountPath: /workspace }
            - { name: settings, mountPath: /settings }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - { name: settings, configMap: { name: settings } }
        - { name: shared-memory, emptyDir: { medium: Memory } }
  volumeClaimTemplates:
    - metadata: { name: workspace }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 200Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: provider
spec:
  selector: { app: provider }
  ports:
    - { name: prefect, port: 4200 }
    - { name: metrics, port: 9464 }
