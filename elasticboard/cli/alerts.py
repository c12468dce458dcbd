"""The command that sends alerts on the jobs of a log."""

import argparse
import signal
import socket
from collections.abc import Sequence

from elasticboard.alerts.flags import add_alert_flags
from elasticboard.alerts.receivers import VARIABLE, BadReceiver, Receiver, take_receivers
from elasticboard.cli.printing import complain, say
from elasticboard.events.text import plural
from elasticboard.log import open_log


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "tell of incidents in a log's jobs, also of one that dies whole"
    parser = commands.add_parser("alerts", help=summary, description=summary)
    parser.set_defaults(run=alerts)
    parser.add_argument(
        "source",
        nargs="*",
        metavar="SOURCE",
        help="logs (default: $ELASTICBOARD_LOG, else ./elasticboard-logs)",
    )
    add_alert_flags(parser.add_argument)
    parser.add_argument("--test", action="store_true", help="send a trial; exits 1 if it is not delivered")


def _test(receivers: Sequence[Receiver]) -> int:
    from elasticboard.alerts.messages import trial

    message, failed = trial(socket.gethostname()), False
    for receiver in receivers:
        if failure := receiver.send(message):
            complain(f"Cannot send to the {receiver}: {failure.reason}.")
            failed = True
        else:
            say(f"Sent a test message to the {receiver}.")
    return int(failed)


def alerts(args: argparse.Namespace) -> int:
    """Sends alerts until SIGINT or SIGTERM, or with --test one trial."""
    from elasticboard.alerts.log_alerter import LogAlerter
    from elasticboard.listing import Listing

    if not (receivers := take_receivers(args.alert)):
        raise BadReceiver(f"Say where the messages go, with --alert URL or ${VARIABLE}.")
    if args.test:
        return _test(receivers)
    logs = [open_log(source) for source in args.source or [None]]
    for log in logs:
        log.jobs()  # a folder that is no log is refused now
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    alerter = LogAlerter(Listing(*logs), receivers, args.board_url)
    try:
        sources = ", ".join(log.source for log in logs)
        say(f"Watching the jobs in {sources} for {plural(len(receivers), 'receiver')}, until Ctrl-C.")
        alerter.run()
    except KeyboardInterrupt:
        alerter.close()
    return 0
