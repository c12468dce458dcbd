"""What is measured of training loops, against what the loops themselves know."""

import gc
import math
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import elasticboard as eb
from agent_plugin.probe.measuring import script_values, shared_values


def weight(value=1.0):
    return torch.nn.Parameter(torch.tensor(value))


def test_each_step_has_its_loss_rate_and_norm(probed):
    w = weight(3.0)
    optimizer = torch.optim.SGD([w], lr=0.5)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        (w * w).backward()
        clip_grad_norm_([w], 100.0)
        optimizer.step()
        schedule.step()
        w.data += 2
    assert probed["loss"] == [(1, 9.0), (2, 4.0), (3, 9.0)]
    assert probed["grad_norm"] == [(1, 6.0), (2, 4.0), (3, 6.0)]
    assert probed["lr"] == [(1, 0.5), (2, 0.25), (3, 0.125)]
    assert [step for step, _ in probed["step_time"]] == [2, 3]
    assert probed.channel.dropped == 0


def test_accumulated_losses_add_up_and_a_scaled_one_is_unscaled(probed):
    w = weight()
    optimizer, scaler = torch.optim.SGD([w], lr=0.0), torch.amp.GradScaler("cpu")
    for parts in ((1.0, 2.0), (math.inf, 2.0), (3.0, 4.0)):
        optimizer.zero_grad()
        for part in parts:
            scaler.scale(w * part / 2).backward()
        scaler.step(optimizer)
        scaler.update()
    assert probed["loss"] == [(1, 1.5), (2, math.inf), (3, 3.5)]


def test_two_optimizers_have_a_loss_and_a_rate_each(probed):
    a, b, c = weight(1.0), weight(2.0), weight()
    first = torch.optim.SGD([{"params": [a]}, {"params": [c]}], lr=0.0)
    second = torch.optim.SGD([b], lr=torch.tensor(0.25))
    for _ in range(2):
        (a * 5).backward()
        first.step()
        (b * 0 + 7).backward()
        second.step()
    assert (probed["loss"], probed["loss/1"]) == ([(1, 5.0), (2, 5.0)], [(1, 7.0), (2, 7.0)])
    assert (probed["lr/1"], probed["lr/2"]) == ([], [(1, 0.25), (2, 0.25)])


def test_under_a_framework_the_loss_has_the_step_that_is_counted_next(probed):
    w = weight(2.0)
    optimizer, steps = torch.optim.SGD([w], lr=1.0), probed.progress.steps
    steps.framework_began(500, "transformers")
    (w * 1).backward()
    optimizer.step()
    steps.framework_stepped(501)
    (w * 1).backward()  # and an optimizer that is none of torch's
    steps.framework_stepped(502)
    assert probed["loss"] == [(1, 2.0), (2, 1.0)]


def test_lbfgs_has_the_loss_that_its_step_returns(probed):
    w = weight(3.0)
    optimizer = torch.optim.LBFGS([w])

    def closure():
        optimizer.zero_grad()
        loss = w**4
        loss.backward()
        return loss

    assert [(1, optimizer.step(closure).item())] == probed["loss"]


def test_a_backward_pass_from_activations_has_no_loss(probed):
    w = weight()
    (w * torch.ones(3)).backward(torch.ones(3))
    torch.autograd.grad(w * 2, w)
    torch.optim.SGD([w]).step()
    assert (probed["loss"], probed.channel.dropped) == ([], 0)


def test_a_nan_is_recorded_before_any_step_and_no_loss_is_kept_alive(probed):
    loss = weight() * math.nan
    loss.backward(retain_graph=True)
    eb.log(again=loss)
    gc.disable()
    try:
        alive = weakref.ref(loss)
        del loss
        assert alive() is None
    finally:
        gc.enable()
    [(step, value)] = probed["loss"]
    assert (step, math.isnan(value)) == (1, True)


def test_a_listener_that_raises_costs_one_observation(probed, capsys):
    probed.meter.on_backward.insert(0, lambda _: 1 / 0)
    w = weight()
    (w * 4).backward()
    torch.optim.SGD([w]).step()
    assert (probed["loss"], probed.channel.dropped) == ([(1, 4.0)], 1)
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_values_that_were_overwritten_unread_are_counted(probed):
    for step in range(shared_values.RING_ENTRIES + 10):
        probed.meter.record("count", float(step), step)
    assert probed["count"] == [(step, step) for step in range(10, shared_values.RING_ENTRIES + 10)]
    assert probed.reader.lost == 10


def test_a_value_that_another_thread_has_overtaken_is_not_lost(probed):
    class Interrupted:
        """Lets another writer and the reader in, once its entry has a number."""

        def __index__(self):
            probed.meter.record("second", 2.0, 1)
            assert probed["second"] == [(1, 2.0)]
            return 1

    probed.meter.record("first", 1.0, Interrupted())
    assert (probed["first"], probed["second"], probed.reader.lost) == ([(1, 1.0)], [(1, 2.0)], 0)


def test_the_script_logs_numbers_and_tensors_at_its_own_step_or_the_jobs(probed):
    w = weight()
    optimizer = torch.optim.SGD([w])
    (w * 2).backward()
    eb.log(before=1)
    optimizer.step()
    eb.log(after=np.float32(2.5))
    eb.log({"val/top 1": torch.tensor([3])}, step=np.int64(70), loss=w * 0)
    assert (probed["before"], probed["after"], probed["val/top 1"]) == ([(1, 1)], [(1, 2.5)], [(70, 3)])
    assert (probed["loss"], probed["script/loss"]) == ([(1, 2.0)], [(70, 0.0)])


def test_names_past_the_limit_are_dropped_with_one_warning(probed, capsys):
    for number in range(script_values.MOST_NAMES + 5):
        eb.log({f"at {number}": 1.0, "at 0": 2.0})
    assert len(probed["at 0"]) == script_values.MOST_NAMES + 5
    assert (probed["at 99"], probed["at 100"]) == ([(0, 1.0)], [])
    assert capsys.readouterr().err.count("'at 100' is one more") == 1


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"a": "high"}, "a is a str"),
        ({"a": None}, "a is a NoneType"),
        ({"a": torch.ones(2, 3)}, r"a has the shape \(2, 3\)"),
        ({"a": np.ones(2)}, "a is a ndarray"),
        ({"a": 1j}, "a is a complex"),
        ({"a": 1, "step": 1.5}, "whole number"),
        ({"a": 1, "step": -1}, "from 0"),
        ({"a": 1, "step": torch.ones((), dtype=int, device="meta")}, "on the host"),
        ({"": 1}, "1 to 200 bytes"),
        ({"a\nb": 1}, "printable"),
        ({"ü" * 101: 1}, "1 to 200 bytes"),
        ({3: 1}, "strings"),
        (0.5, "name=value"),
    ],
)
def test_bad_values_are_refused_also_without_the_probe(values, message):
    with pytest.raises((TypeError, ValueError), match=message):
        eb.log(values)


def test_eb_log_is_light_and_shares_its_name_with_the_package():
    script = """if True:
        import sys, elasticboard as eb
        eb.log(step=1, accuracy=0.5)
        assert not {"msgspec", "torch", "elasticboard.log"} & sys.modules.keys()
        from elasticboard import log
        import elasticboard.log.directory
        assert log.open_log is sys.modules["elasticboard.log"].open_log
        assert elasticboard.log.directory.HEADER
        eb.log(accuracy=0.5)
    """
    subprocess.run([sys.executable, "-c", script], check=True)
