import time


def wait_for(condition, what, timeout=90):
    """The condition's first true value. The time-out only bounds a failure; it measures nothing."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        if value := condition():
            return value
        time.sleep(0.05)
    raise AssertionError(f"gave up after {timeout} s waiting for {what}")
