"""What Kubeflow's operators make of a recipe, following their source. They do not run here.

Trainer v2: pkg/runtime/framework/plugins/torch/torch.go in kubeflow/trainer, and JobSet's defaults.
PyTorchJob: envvar.go and elastic.go in pkg/controller.v1/pytorch of kubeflow/training-operator.
"""

import copy

TRAINER_PORT = 29500
PYTORCHJOB_PORT = 23456
INDEX = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}


def _variables(**values):
    return [{"name": name, "value": str(value)} for name, value in values.items()]


def trainjob_objects(runtime, trainjob, port=TRAINER_PORT):
    """Returns the headless Service and the Indexed Job of a TrainJob."""
    name, trainer = trainjob["metadata"]["name"], trainjob["spec"]["trainer"]
    [replicated] = runtime["spec"]["template"]["spec"]["replicatedJobs"]
    spec = copy.deepcopy(replicated["template"]["spec"])
    spec |= {
        "completionMode": "Indexed",
        "completions": trainer["numNodes"],
        "parallelism": trainer["numNodes"],
    }
    spec["template"]["spec"]["subdomain"] = name
    [container] = spec["template"]["spec"]["containers"]
    container |= {"args": trainer["args"], "resources": trainer["resourcesPerNode"]}
    container["env"] += [
        {"name": "PET_NODE_RANK", "valueFrom": INDEX},
        *_variables(
            PET_NNODES=trainer["numNodes"],
            PET_NPROC_PER_NODE=trainer["numProcPerNode"],
            PET_MASTER_ADDR=f"{name}-node-0-0.{name}",
            PET_MASTER_PORT=port,
        ),
    ]
    return [
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": {"clusterIP": "None"}},
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": f"{name}-node-0"}, "spec": spec},
    ]


def pytorchjob_pods(job, port=PYTORCHJOB_PORT):
    """Returns the pods of a PyTorchJob that has an elastic policy and no master."""
    name, policy = job["metadata"]["name"], job["spec"]["elasticPolicy"]
    workers = job["spec"]["pytorchReplicaSpecs"]["Worker"]
    spec = copy.deepcopy(workers["template"]["spec"]) | {"restartPolicy": "Never"}
    spec["containers"][0]["env"] += _variables(
        PYTHONUNBUFFERED=1,
        PET_NPROC_PER_NODE=job["spec"]["nprocPerNode"],
        PET_RDZV_ENDPOINT=f"{name}-worker-0:{port}",
        PET_RDZV_BACKEND=policy["rdzvBackend"],
        PET_NNODES=f"{policy['minReplicas']}:{policy['maxReplicas']}",
        PET_MAX_RESTARTS=policy["maxRestarts"],
    )
    return [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"{name}-worker-{index}"}, "spec": spec}
        for index in range(workers["replicas"])
    ]
