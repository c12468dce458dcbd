# A job of 4 nodes for Kubeflow Trainer v2. The operator sets PET_NNODES, PET_NPROC_PER_NODE, PET_NODE_RANK,
# PET_MASTER_ADDR and PET_MASTER_PORT, and `elasticboard run` reads them as torchrun does.
#
# Replace `my-training-image` with an image that has elasticboard, and `shared` with a ReadWriteMany claim that
# holds train.py, its checkpoints and the log. The runtime is applied once, and serves any number of TrainJobs.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: elasticboard
  labels: {trainer.kubeflow.org/framework: torch}
spec:
  mlPolicy:
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
            spec:
              backoffLimit: 6  # for pods that die by themselves; a script that fails spends --max-restarts
              podFailurePolicy:
                rules:
                  - {action: FailJob, onExitCodes: {operator: In, values: [70, 71]}}
                  - {action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}
                  - {action: Ignore, onExitCodes: {operator: In, values: [75]}}
              template:
                spec:
                  restartPolicy: Never
                  terminationGracePeriodSeconds: 165  # twice --save-timeout, and 45 s to stop and leave
                  shareProcessNamespace: true  # the agent is then not process 1
                  containers:
                    - name: node
                      image: my-training-image
                      workingDir: /shared
                      env:
                        - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
                        - {name: ELASTICBOARD_LOG, value: /shared/elasticboard-logs}
                      command:
                        - elasticboard
                        - run
                        - --max-restarts=3
                        - --local-addr=$(POD_IP)
                        - --drain-on-sigterm
                        - --drain-exit-code=75
                        - --final-exit-code=71
                      volumeMounts: [{name: shared, mountPath: /shared}, {name: shm, mountPath: /dev/shm}]
                  volumes:
                    - {name: shared, persistentVolumeClaim: {claimName: shared}}
                    - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata: {name: train}
spec:
  runtimeRef: {kind: TrainingRuntime, name: elasticboard}
  trainer:
    args: [train.py]
    numNodes: 4
    numProcPerNode: 8
    resourcesPerNode: {limits: {nvidia.com/gpu: "8"}}
