"""Starts `elasticboard run`, or says in one line that this torch cannot carry its agent."""

import gc
import sys
from typing import NoReturn

from agent_plugin.compat.required_names import Unsupported


def main(argv: list[str]) -> NoReturn:
    """Imports torch's agent and runs it, or exits with the reason why this torch is not supported."""
    gc.disable()  # collecting among what torch's import leaves behind delays the workers and frees little
    try:
        from agent_plugin.compat import torch_compat
        from agent_plugin.startup import run

        torch_compat.require_agent()
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "torch":
            raise
        sys.exit(f"[elasticboard] {Unsupported(str(error).partition(' (')[0])}")
    except Unsupported as error:
        sys.exit(f"[elasticboard] {error}")
    gc.freeze()
    gc.enable()
    run.main(argv)
