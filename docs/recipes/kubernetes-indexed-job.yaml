# A job of 4 nodes as a plain Indexed Job, without a supervisor. It is the output of:
#
#   eb.KubeCluster("/shared/train.py", nodes=4, gpus_per_node=8, image="my-training-image", start=False,
#       volumes={"/shared": "shared"}, log="/shared/elasticboard-logs").manifest(standalone=True)
#
# Replace `my-training-image` with an image that has elasticboard, and the claim `shared` with a ReadWriteMany one
# that holds train.py. The first pod hosts the rendezvous, so the others wait while that one is being replaced.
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
    elasticboard/role: node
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
  completionMode: Indexed
  completions: 4
  parallelism: 4
  successPolicy:
    rules:
    - succeededCount: 1
  backoffLimit: 8
  podFailurePolicy:
    rules:
    - action: FailJob
      onExitCodes:
        containerName: agent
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
        containerName: agent
        operator: In
        values:
        - 75
  ttlSecondsAfterFinished: 86400
  template:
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
        - --nnodes=1:4
        - --rdzv-backend=c10d
        - --rdzv-endpoint=train-1-0.train-1:29400
        - --rdzv-id=train-1
        - --board-name=train
        - --drain-exit-code=75
        - --final-exit-code=71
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
      subdomain: train-1
