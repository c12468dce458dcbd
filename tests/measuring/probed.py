"""A probe's measuring parts inside the test's own process, and what they have written."""

import os

from agent_plugin.monitor.measuring.samples import SampleReader
from agent_plugin.probe.channel import Channel
from agent_plugin.probe.measuring.curves import Curves
from agent_plugin.probe.measuring.meter import Meter
from agent_plugin.probe.measuring.script_values import ScriptValues
from agent_plugin.probe.progress import Progress
from elasticboard import in_script
from tests.probe.recorded import OWNERSHIP


class Probed:
    def __init__(self):
        self.channel = Channel()
        self.progress = Progress(self.channel, OWNERSHIP, print)
        self.meter = Meter(self.channel, self.progress)
        self.curves = Curves(self.meter, self.progress.steps, self.channel)
        self.script_values = ScriptValues(self.meter, self.curves, self.channel)
        self.curves.attach()
        self.script_values.attach(in_script)
        self.reader = SampleReader(os.fdopen(self.meter.connect(), "rb", buffering=0))
        self._values = {}

    def __getitem__(self, name):
        """Returns the steps and values of one name so far."""
        for key, samples in self.reader.read().items():
            self._values.setdefault(key.text, []).extend((sample.step, sample.value) for sample in samples)
        return self._values.get(name, [])
