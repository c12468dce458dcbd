# A job of 2 to 4 nodes for Kubeflow's Training Operator v1. The operator sets PET_NNODES, PET_NPROC_PER_NODE,
# PET_MAX_RESTARTS, PET_RDZV_BACKEND and PET_RDZV_ENDPOINT, and `elasticboard run` reads them as torchrun does.
#
# Replace `my-training-image` with an image that has elasticboard, and `shared` with a ReadWriteMany claim that
# holds train.py, its checkpoints and the log.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata: {name: train}
spec:
  nprocPerNode: "8"
  elasticPolicy: {rdzvBackend: c10d, minReplicas: 2, maxReplicas: 4, maxRestarts: 3}
  pytorchReplicaSpecs:
    Worker:
      replicas: 4
      # The operator replaces a pod that exits with 128 or more, as a drained or killed one does. Any other code
      # fails the job. With OnFailure, each new container would get a new budget of restarts.
      restartPolicy: ExitCode
      template:
        spec:
          terminationGracePeriodSeconds: 165  # twice --save-timeout, and 45 s to stop and leave
          shareProcessNamespace: true  # the agent is then not process 1
          containers:
            - name: pytorch
              image: my-training-image
              workingDir: /shared
              env:
                - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
                - {name: ELASTICBOARD_LOG, value: /shared/elasticboard-logs}
              command:
                - elasticboard
                - run
                - --local-addr=$(POD_IP)
                - --drain-on-sigterm
                - --drain-exit-code=143
                - train.py
              resources: {limits: {nvidia.com/gpu: "8"}}
              volumeMounts: [{name: shared, mountPath: /shared}, {name: shm, mountPath: /dev/shm}]
          volumes:
            - {name: shared, persistentVolumeClaim: {claimName: shared}}
            - {name: shm, emptyDir: {medium: Memory}}
