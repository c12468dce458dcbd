"""The flags of `launch --on kubernetes`."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

if TYPE_CHECKING:
    from elasticboard.launcher.config import SupervisorConfig
    from elasticboard.launcher.submission import Submission


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name, value


def add_flags(group: "argparse._ArgumentGroup") -> None:
    def add_pairs(flag: str, metavar: str, help: str) -> None:
        group.add_argument(
            flag,
            type=_pair,
            action="append",
            default=[],
            metavar=metavar,
            help=help,
            dest=f"kube_{flag[2:].replace('-', '_')}",
        )

    group.add_argument("--image", default="", help="with torch and elasticboard[kubernetes]")
    group.add_argument("--namespace", help="default: the kubeconfig's")
    group.add_argument("--context", help="of the kubeconfig (default: its current one)")
    add_pairs("--volume", "PATH=CLAIM", "mount a PersistentVolumeClaim; repeatable, like the next five")
    add_pairs("--resource", "NAME=AMOUNT", "for each pod, such as memory=64Gi")
    add_pairs("--node-selector", "LABEL=VALUE", "run only on machines with this label")
    add_pairs("--env", "NAME=VALUE", "set a variable in the pods")
    group.add_argument(
        "--secret",
        action="append",
        default=[],
        metavar="NAME",
        help="pass this variable of yours on, in a Secret",
    )
    group.add_argument(
        "--file",
        action="append",
        default=[],
        metavar="PATH",
        help="send a file or folder along with the script",
    )
    group.add_argument(
        "--time-limit", type=int, metavar="S", help="seconds after which a pod saves and is requeued"
    )
    group.add_argument("--service-account", metavar="NAME", help="the supervisor's (default: elasticboard)")
    group.add_argument(
        "--log-in-pods", metavar="SOURCE", help="the log as the pods reach it (default: as here)"
    )
    group.add_argument(
        "--pod", metavar="FILE", help="YAML to merge into the pod template, such as tolerations"
    )


def _read_template(path: str) -> dict[str, Any]:
    try:
        return msgspec.yaml.decode(Path(path).read_bytes(), type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise ValueError(f"{path} is not a pod template in YAML: {error}") from None


def submission(args: argparse.Namespace, config: "SupervisorConfig") -> "Submission":
    from elasticboard.launcher.kube.options import KubeOptions
    from elasticboard.launcher.kube.submission import KubeSubmission

    if unset := [name for name in args.secret if name not in os.environ]:
        raise ValueError(
            f"--secret takes the name of a variable, and ${unset[0].partition('=')[0]} is not set."
        )
    options = KubeOptions(
        image=args.image,
        namespace=args.namespace,
        context=args.context,
        gpus_per_node=args.gpus_per_node,
        volumes=dict(args.kube_volume),
        resources=dict(args.kube_resource),
        node_selector=dict(args.kube_node_selector),
        secrets={name: os.environ[name] for name in args.secret},
        files=args.file,
        time_limit=args.time_limit,
        service_account=args.service_account,
        log_in_pods=args.log_in_pods,
        pod=_read_template(args.pod) if args.pod else {},
    )
    config.plan = msgspec.structs.replace(config.plan, env=dict(args.kube_env))
    return KubeSubmission(config, options)
