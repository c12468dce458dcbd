# etcd, a job of 2 to 4 nodes, and the dashboard. NOT RUN ON A CLUSTER: it has only been checked against
# the Kubernetes schemas and elasticboard's own flags.
#
# Replace the two `my-training-image` lines with an image that has train.py and elasticboard[etcd], and give
# the job a volume for its checkpoints. Replace `my-etcd-image` too. Then:
#
#   kubectl apply -f kubernetes.yaml
#   kubectl logs deployment/elasticboard            # prints the URL's token
#   kubectl port-forward deployment/elasticboard 5006
#
# This etcd has no users, so the NetworkPolicy decides who can control the job. It is not the cluster's own.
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
            matchExpressions: [{key: app, operator: In, values: [etcd, train, elasticboard]}]
---
# An indexed Job calls its pods' hosts train-0, train-1 and so on, also when it replaces one.
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimitPerIndex: 2  # a pod that fails is replaced, and the others go on meanwhile
  podFailurePolicy:
    rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}]
  template:
    metadata: {labels: {app: train}}
    spec:
      restartPolicy: Never
      containers:
        - name: agent
          image: my-training-image
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: ELASTICBOARD_LOG, value: "etcd://etcd-0.etcd,etcd-1.etcd,etcd-2.etcd/jobs"}
          command:
            - elasticboard
            - run
            - --nnodes=2:4
            - --nproc-per-node=8
            - --max-restarts=3
            - --rdzv-backend=etcd3
            - --rdzv-endpoint=etcd-0.etcd,etcd-1.etcd,etcd-2.etcd
            - --rdzv-id=train
            - --rdzv-conf=connect_timeout=300
            - --local-addr=$(POD_IP)
            - train.py
          resources: {limits: {nvidia.com/gpu: 8}}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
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
