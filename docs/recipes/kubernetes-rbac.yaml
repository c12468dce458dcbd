# The rights that eb.KubeCluster and `elasticboard launch --on kubernetes` need. Apply it once in each namespace:
#
#   kubectl apply --namespace=research -f kubernetes-rbac.yaml
#
# Replace the subject of the last binding with the people who submit jobs. Those who have the built-in role `edit`
# in the namespace need only the first three objects.
apiVersion: v1
kind: ServiceAccount
metadata: {name: elasticboard}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: elasticboard-supervisor}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, list, watch, delete]}
  - {apiGroups: [""], resources: [services], verbs: [get]}  # the job's Service owns its pods
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}  # to tell its own eviction from the job's deletion
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: elasticboard-supervisor}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: elasticboard-supervisor}
subjects: [{kind: ServiceAccount, name: elasticboard}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: elasticboard-submitter}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, delete]}
  - {apiGroups: [""], resources: [services, secrets], verbs: [create, delete]}
  - {apiGroups: [""], resources: [configmaps], verbs: [create, get, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [create, list]}  # pods are only created in a dry run
  - {apiGroups: [""], resources: [pods, persistentvolumeclaims], verbs: [get]}  # only for a notebook in a pod
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: elasticboard-submitter}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: elasticboard-submitter}
subjects: [{kind: ServiceAccount, name: my-notebook}]
