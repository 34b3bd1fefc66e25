import signal

import pytest

from pdfnet_jax.train.stopping import StopReason, StopRequests
from tests.helpers import build_tiny_arguments, read_metrics_log, read_run_model, run_cli
from tests.train.helpers import assert_same_weights, count_logged_steps, wait_until


@pytest.fixture
def default_sigint_handler():
    """If pytest is a background job, it ignores SIGINT, and its children would inherit that."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.usefixtures("default_sigint_handler")
def test_sigint_saves_checkpoint_and_exits(tmp_path, launch_cli):
    overrides = ["train.log_every=1", "train.checkpoint_every=1000"]
    process = launch_cli(build_tiny_arguments(tmp_path, *overrides))
    wait_until(lambda: count_logged_steps(tmp_path) >= 2, process)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    saved_step = read_run_model(tmp_path).provenance["step"]
    assert 2 <= saved_step == read_metrics_log(tmp_path)[-1]["step"] < 60
    assert "press Ctrl-C again" in process.stderr.read()


@pytest.mark.usefixtures("default_sigint_handler")
@pytest.mark.parametrize("owns_process", [False, True])
def test_second_sigint_stops_immediately(owns_process):
    stop_requests = StopRequests(owns_process=owns_process)
    stop_requests.has_progress = True
    with stop_requests.catch_signals():
        signal.raise_signal(signal.SIGINT)
        second_handler = signal.getsignal(signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert stop_requests.reason == StopReason.SIGINT
    assert second_handler == (signal.SIG_DFL if owns_process else signal.default_int_handler)


@pytest.fixture(scope="module")
def resumed_run(tmp_path_factory):
    """A run that reached a time limit and resumed with profiling, and its step at the limit."""
    workdir = tmp_path_factory.mktemp("resumed")
    assert run_cli(*build_tiny_arguments(workdir), "--time-limit", 0) == 0
    stopped_step = read_run_model(workdir).provenance["step"]
    assert run_cli(*build_tiny_arguments(workdir), "--profile") == 0
    return workdir, stopped_step


def test_time_limit_exports_model(resumed_run):
    _, stopped_step = resumed_run
    assert stopped_step == 1


def test_time_limit_does_not_change_final_weights(resumed_run, tiny_run):
    workdir, _ = resumed_run
    assert_same_weights(workdir, tiny_run)


def test_profile_writes_trace(resumed_run):
    workdir, _ = resumed_run
    assert any(workdir.glob("tensorboard/plugins/profile/*/*.xplane.pb"))
