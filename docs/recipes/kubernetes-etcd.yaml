# An etcd of three members for logs and rendezvous, and a dashboard of the jobs in it.
#
# Replace `my-etcd-image`, and `my-training-image` with an image that has elasticboard[etcd]. Then:
#
#   kubectl apply -f kubernetes-etcd.yaml
#   kubectl logs deployment/elasticboard            # prints the URL's token
#   kubectl port-forward deployment/elasticboard 5006
#
# This etcd has no users, so the NetworkPolicy decides who can control the jobs. It admits the pods that have the
# label app.kubernetes.io/part-of=elasticboard. Give that label to your notebook's pod too.
apiVersion: v1
kind: Service
metadata: {name: etcd}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: etcd}
  ports: [{name: client, port: 2379}, {name: peer, port: 2380}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: etcd}
spec:
  serviceName: etcd
  replicas: 3
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: etcd}}
  template:
    metadata: {labels: {app: etcd}}
    spec:
      enableServiceLinks: false  # etcd would read ETCD_* as its own settings
      containers:
        - name: etcd
          image: my-etcd-image  # any image of etcd 3.4 or later
          env: [{name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]
          command:
            - etcd
            - --name=$(POD)
            - --data-dir=/data/etcd
            - --listen-client-urls=http://0.0.0.0:2379
            - --listen-peer-urls=http://0.0.0.0:2380
            - --advertise-client-urls=http://$(POD).etcd:2379
            - --initial-advertise-peer-urls=http://$(POD).etcd:2380
            - --initial-cluster=etcd-0=http://etcd-0.etcd:2380,etcd-1=http://etcd-1.etcd:2380,etcd-2=http://etcd-2.etcd:2380
            - --auto-compaction-retention=5m
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 8Gi}}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: etcd}
spec:
  podSelector: {matchLabels: {app: etcd}}
  ingress:
    - from:
        - podSelector:
            matchExpressions: [{key: app, operator: In, values: [etcd, elasticboard]}]
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: elasticboard}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: elasticboard}
spec:
  selector: {matchLabels: {app: elasticboard}}
  template:
    metadata: {labels: {app: elasticboard}}
    spec:
      containers:
        - name: board
          image: my-training-image
          command: [elasticboard, serve, "etcd://etcd-0.etcd,etcd-1.etcd,etcd-2.etcd/jobs", --port=5006]
