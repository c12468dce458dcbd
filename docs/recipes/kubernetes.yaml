# What eb.KubeCluster submits for 4 nodes of 8 GPUs: a supervisor, which makes the nodes' pods from `node_pod`.
# It needs kubernetes-rbac.yaml. This prints the same for your own job:
#
#   elasticboard launch --dry-run --on kubernetes --nodes 4 --gpus-per-node 8 --image my-training-image \
#       --volume /shared=shared --board-log /shared/elasticboard-logs /shared/train.py
#
# Each run needs a new id in place of train-1, which that command makes up. A job that has a Secret can only be
# applied from cluster.manifest(show_secrets=True).
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: train-1
  labels:
    elasticboard/job: train-1
data:
  job.yaml: |
    job: train-1
    plan:
      script: /shared/train.py
      nodes: 4
      nproc_per_node: 8
    node_pod:
      metadata:
        labels:
          app.kubernetes.io/part-of: elasticboard
          elasticboard/job: train-1
          elasticboard/role: node
          sidecar.istio.io/inject: 'false'
      spec:
        restartPolicy: Never
        terminationGracePeriodSeconds: 165
        shareProcessNamespace: true
        tolerations:
        - key: node.kubernetes.io/not-ready
          operator: Exists
          effect: NoExecute
          tolerationSeconds: 30
        - key: node.kubernetes.io/unreachable
          operator: Exists
          effect: NoExecute
          tolerationSeconds: 30
        containers:
        - name: agent
          image: my-training-image
          env:
          - name: PET_LOCAL_ADDR
            valueFrom:
              fieldRef:
                fieldPath: status.podIP
          - name: PET_BOARD_LOG
            value: /shared/elasticboard-logs
          - name: PET_BOARD_NODE
            valueFrom:
              fieldRef:
                fieldPath: metadata.labels['elasticboard/node']
          resources:
            limits:
              nvidia.com/gpu: '8'
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
          - name: volume-0
            mountPath: /dev/shm
          - name: volume-1
            mountPath: /shared
          command:
          - elasticboard
          - run
          - --nnodes=1:8
          - --rdzv-backend=c10d
          - --rdzv-endpoint=train-1:29400
          - --rdzv-id=train-1
          - --rdzv-conf=is_host=0,live_nodes_key=elasticboard.live_nodes,reserve_key=elasticboard.reserve,last_call_timeout=20,queue_timeout=2592000
          - --board-job=train-1
          - --board-name=train
          - --tee=3
          - --drain-exit-code=75
          - --nproc-per-node=8
          - --max-restarts=3
          - --on-hang=report
          - --on-bad-node=exclude
          - --hang-timeout=300.0
          - --save-timeout=60.0
          - --drain-on-sigterm
          - /shared/train.py
        volumes:
        - name: volume-0
          emptyDir:
            medium: Memory
        - name: volume-1
          persistentVolumeClaim:
            claimName: shared
---
apiVersion: v1
kind: Service
metadata:
  name: train-1
  labels:
    elasticboard/job: train-1
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    elasticboard/job: train-1
    elasticboard/role: supervisor
  ports:
  - name: rendezvous
    port: 29400
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train-1
  labels:
    elasticboard/job: train-1
spec:
  backoffLimit: 6
  podFailurePolicy:
    rules:
    - action: FailJob
      onExitCodes:
        containerName: supervisor
        operator: In
        values:
        - 70
        - 71
    - action: Ignore
      onPodConditions:
      - type: DisruptionTarget
        status: 'True'
    - action: Ignore
      onExitCodes:
        containerName: supervisor
        operator: In
        values:
        - 75
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      labels:
        app.kubernetes.io/part-of: elasticboard
        elasticboard/job: train-1
        elasticboard/role: supervisor
        sidecar.istio.io/inject: 'false'
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
    spec:
      serviceAccountName: elasticboard
      restartPolicy: Never
      terminationGracePeriodSeconds: 165
      containers:
      - name: supervisor
        command:
        - elasticboard
        - kube-supervisor
        - /run/elasticboard/config/job.yaml
        image: my-training-image
        env:
        - name: PET_LOCAL_ADDR
          valueFrom:
            fieldRef:
              fieldPath: status.podIP
        - name: PET_BOARD_LOG
          value: /shared/elasticboard-logs
        volumeMounts:
        - name: volume-0
          mountPath: /dev/shm
        - name: volume-1
          mountPath: /shared
        - name: config
          mountPath: /run/elasticboard/config
        terminationMessagePolicy: FallbackToLogsOnError
        resources:
          requests:
            cpu: 250m
            memory: 1Gi
          limits:
            cpu: '1'
            memory: 4Gi
      tolerations:
      - key: node.kubernetes.io/not-ready
        operator: Exists
        effect: NoExecute
        tolerationSeconds: 30
      - key: node.kubernetes.io/unreachable
        operator: Exists
        effect: NoExecute
        tolerationSeconds: 30
      volumes:
      - name: volume-0
        emptyDir:
          medium: Memory
      - name: volume-1
        persistentVolumeClaim:
          claimName: shared
      - name: config
        configMap:
          name: train-1
