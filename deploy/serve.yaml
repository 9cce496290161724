# `steading serve` in the cluster, after rbac.yaml. It has a namespace of its own: whoever may make pods in a
# namespace can read its secrets.
apiVersion: v1
kind: Namespace
metadata:
  name: steading-host
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata: { name: steading, namespace: steading-host }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: steading-host, namespace: steading }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: steading }
subjects:
  - { kind: ServiceAccount, name: steading, namespace: steading-host }
---
apiVersion: v1
kind: ConfigMap
metadata: { name: steading, namespace: steading-host }
data:
  config.toml: |
    [sandbox]
    backend = "kubernetes"

    [kubernetes]
    namespace = "steading"
---
apiVersion: apps/v1
kind: StatefulSet
metadata: { name: steading, namespace: steading-host }
spec:
  # The log is one SQLite file.
  replicas: 1
  selector:
    matchLabels: { app.kubernetes.io/name: steading, app.kubernetes.io/component: host }
  template:
    metadata:
      labels: { app.kubernetes.io/name: steading, app.kubernetes.io/component: host }
    spec:
      serviceAccountName: steading
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: steading
          # Yours, with steading and git in it: see the Containerfile.
          image: steading:0.1.0
          command:
            - sh
            - -ec
            - mkdir -p -m 700 "$STEADING_HOME"; ln -sf /config/config.toml "$STEADING_HOME"; exec steading serve
          env:
            - { name: HOME, value: /data/home }
            - { name: STEADING_HOME, value: /data/steading }
          envFrom:
            - secretRef: { name: steading, optional: true }
          resources:
            requests: { cpu: 50m, memory: 128Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: config, mountPath: /config }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: config, configMap: { name: steading } }
        - { name: tmp, emptyDir: {} }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 20Gi } }
