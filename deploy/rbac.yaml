# All that steading must be allowed, in one namespace. Bind the role to a person to run it from outside.
apiVersion: v1
kind: Namespace
metadata:
  name: steading
  labels:
    pod-security.kubernetes.io/enforce: baseline
---
apiVersion: v1
kind: ServiceAccount
metadata: { name: steading, namespace: steading }
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: steading, namespace: steading }
rules:
  - { apiGroups: [""], resources: [pods, persistentvolumeclaims], verbs: [create, get, delete] }
  - { apiGroups: [""], resources: [pods/exec], verbs: [create, get] }
  # To say why a volume claim waits.
  - { apiGroups: [""], resources: [events], verbs: [list] }
  # A job runs nothing. It is the lease that takes a forsaken pod away.
  - { apiGroups: [batch], resources: [jobs], verbs: [create, patch, delete] }
  - { apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [create, get] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: steading, namespace: steading }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: steading }
subjects:
  - { kind: ServiceAccount, name: steading, namespace: steading }
