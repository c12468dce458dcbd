# A job of 2 to 4 nodes as a plain Indexed Job, which needs no rights beyond creating it.
#
# Apply kubernetes-etcd.yaml first. Replace `my-training-image` with an image that has elasticboard[etcd], and
# `shared` with a ReadWriteMany claim that holds train.py and its checkpoints.
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed  # the hosts are called train-0, train-1 and so on, also when a pod is replaced
  completions: 4
  parallelism: 4
  backoffLimitPerIndex: 2  # for a pod that dies by itself; a script that fails spends --max-restarts
  podFailurePolicy:
    rules:
      - {action: FailJob, onExitCodes: {operator: In, values: [70, 71]}}  # new pods would get a new budget
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}
      - {action: Ignore, onExitCodes: {operator: In, values: [75]}}
  successPolicy:
    rules: [{succeededCount: 1}]  # an agent exits 0 only when all ranks have, so a late pod must not start anew
  template:
    metadata: {labels: {app.kubernetes.io/part-of: elasticboard}}
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 165  # twice --save-timeout, 30 s for the workers to stop and 15 s to leave
      shareProcessNamespace: true  # the agent is then not process 1, which would have to reap orphans
      containers:
        - name: agent
          image: my-training-image
          workingDir: /shared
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
            - --drain-on-sigterm
            - --drain-exit-code=75
            - --final-exit-code=71
            - train.py
          resources: {limits: {nvidia.com/gpu: "8"}}
          volumeMounts: [{name: shared, mountPath: /shared}, {name: shm, mountPath: /dev/shm}]
      volumes:
        - {name: shared, persistentVolumeClaim: {claimName: shared}}
        - {name: shm, emptyDir: {medium: Memory}}
