"""Locks and training runs in `gs://` directories, with the real clients and a fake server."""

import asyncio
import itertools
import shutil
import threading
import time
from collections import defaultdict
from contextlib import closing
from types import SimpleNamespace

import fsspec
import pytest
from etils import epath
from orbax.checkpoint._src.path import gcs_utils

from pdfnet_jax import InputError
from pdfnet_jax.io import buckets
from pdfnet_jax.io.buckets import BucketLock
from pdfnet_jax.train.workdir import Workdir
from tests.fake_gcs import SIMULATED_SECOND, FakeGCSServer
from tests.helpers import build_tiny_arguments, read_directory, read_run_model, run_cli, write_pairs
from tests.tiny import TINY
from tests.train.helpers import assert_same_run, assert_same_weights, read_metric, write_config

RUN_URL = "gs://bucket/run"
LOCK_NAME = "run/.lock"
LOCK_URL = f"gs://bucket/{LOCK_NAME}"


@pytest.fixture(scope="session")
def gcs_server():
    """TensorStore reads the endpoint once per process, so all tests share one server."""
    with FakeGCSServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def bucket(gcs_server, monkeypatch):
    """An empty bucket. Each client gets an endpoint and credentials, so none contacts Google."""
    import gcsfs

    gcs_server.reset_state()
    client = gcsfs.core.GCSFileSystem("project", token="anon", endpoint_url=gcs_server.url)
    client.invalidate_cache()
    monkeypatch.setattr(fsspec, "filesystem", lambda *_, **__: client)
    monkeypatch.setenv("EPATH_USE_TF", "0")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("TENSORSTORE_GCS_HTTP_URL", gcs_server.url)
    monkeypatch.setenv("GOOGLE_AUTH_TOKEN_FOR_TESTING", "token")
    monkeypatch.setattr(gcs_utils, "_get_bucket_info", lambda _: gcs_utils._BucketInfo())
    fast_asyncio = SimpleNamespace(sleep=lambda seconds: asyncio.sleep(SIMULATED_SECOND * seconds))
    monkeypatch.setattr(gcsfs.retry, "asyncio", fast_asyncio)
    monkeypatch.setattr(buckets, "HEARTBEAT_SECONDS", 10 * SIMULATED_SECOND)
    epath.backend.fsspec_backend._get_filesystem.cache_clear()
    yield gcs_server
    epath.backend.fsspec_backend._get_filesystem.cache_clear()


def download_run(bucket, directory):
    for name, content in bucket.objects.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory / "run"


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(SIMULATED_SECOND)


def inject_competing_write(bucket, trigger_method):
    """Let another process write the lock just before each request with `trigger_method`."""

    def write_lock(method, name):
        if method == trigger_method:
            bucket.objects[LOCK_NAME], bucket.generations[LOCK_NAME] = b"another run", 2

    bucket.inject_failure = write_lock


@pytest.mark.parametrize("initial_objects", [{}, {LOCK_NAME: b"stale"}])
def test_lock_acquire_does_not_overwrite_concurrent_owner(bucket, initial_objects):
    bucket.objects |= initial_objects
    inject_competing_write(bucket, "POST")
    with pytest.raises(TimeoutError):
        BucketLock(LOCK_URL).acquire()
    assert bucket.objects[LOCK_NAME] == b"another run"


def test_lock_acquire_tolerates_lost_response(bucket, monkeypatch):
    client = fsspec.filesystem("gcs")
    pipe_file = client.pipe_file

    def write_twice(*args, **kwargs):  # As the client's retry does.
        pipe_file(*args, **kwargs)
        pipe_file(*args, **kwargs)

    monkeypatch.setattr(client, "pipe_file", write_twice)
    (lock := BucketLock(LOCK_URL)).acquire()
    lock.release()
    assert not lock.is_lost
    assert LOCK_NAME not in bucket.objects


def test_lock_acquire_reports_permission_error(bucket):
    bucket.inject_failure = lambda method, _: method == "POST" and 403
    with pytest.raises(InputError, match=LOCK_NAME):
        BucketLock(LOCK_URL).acquire()


def test_lock_release_does_not_delete_concurrent_owner(bucket):
    (lock := BucketLock(LOCK_URL)).acquire()
    inject_competing_write(bucket, "DELETE")
    lock.release()
    assert bucket.objects[LOCK_NAME] == b"another run"


def test_lock_rejects_second_run(bucket, assert_cli_error):
    with closing(Workdir(RUN_URL)) as workdir, workdir.hold_lock():
        assert_cli_error(build_tiny_arguments(RUN_URL), RUN_URL, "locked")


def test_lock_survives_outage(bucket):
    with closing(Workdir(RUN_URL)) as workdir, workdir.hold_lock():
        bucket.inject_failure = lambda *_: 503
        time.sleep(60 * SIMULATED_SECOND)
        bucket.inject_failure, write_count = lambda *_: None, len(bucket.write_log)
        wait_until(lambda: len(bucket.write_log) > write_count)
        workdir.upload_changes()


def test_lock_release_ignores_failure(bucket):
    with closing(Workdir(RUN_URL)) as workdir, workdir.hold_lock():
        bucket.inject_failure = lambda method, _: method == "DELETE" and 503
    assert LOCK_NAME in bucket.objects


@pytest.mark.parametrize("trigger_method", ["GET", "POST"])
def test_upload_fails_after_lock_takeover(bucket, trigger_method):
    with closing(Workdir(RUN_URL)) as workdir, workdir.hold_lock():
        inject_competing_write(bucket, trigger_method)
        time.sleep(50 * SIMULATED_SECOND)
        with pytest.raises(InputError, match=f"{RUN_URL}: .*lock"):
            workdir.upload_changes()
    assert bucket.objects[LOCK_NAME] == b"another run"


def test_metrics_uploads_are_rate_limited(bucket):
    with closing(Workdir(RUN_URL)) as workdir:
        for step in range(20):
            workdir.append_metrics({"step": step})
    assert len(bucket.write_log) <= 1


def test_metrics_upload_recovers_all_lines_after_outage(bucket, monkeypatch):
    with closing(Workdir(RUN_URL)) as workdir:
        for step in range(20):
            workdir.append_metrics({"step": step})
        monkeypatch.setattr("pdfnet_jax.train.workdir.UPLOAD_INTERVAL_SECONDS", 0)
        bucket.inject_failure = lambda *_: 503
        workdir.append_metrics({"step": 20})
        bucket.inject_failure = lambda *_: None
        workdir.append_metrics({"step": 21})
    assert bucket.objects["run/metrics.jsonl"].count(b"\n") == 22


def test_remote_run_resumes_despite_storage_failures(tiny_run, bucket, tmp_path):
    bucket.inject_failure = lambda method, name: method == "POST" and "60/commit" in name and 503
    assert run_cli(*build_tiny_arguments(RUN_URL)) == 1
    bucket.objects[LOCK_NAME] = b"stale"
    statuses = defaultdict(lambda: itertools.cycle([503, None, None]))
    # TensorStore's backoff cannot be shortened, so its requests get no failures.
    bucket.inject_failure = lambda method, name: (
        "/default/" not in name and next(statuses[method, name])
    )
    assert run_cli(*build_tiny_arguments(RUN_URL)) == 0
    assert_same_run(workdir := download_run(bucket, tmp_path), tiny_run)
    assert [path.name for path in (workdir / "checkpoints").iterdir()] == ["60"]
    assert LOCK_NAME not in bucket.objects
    assert {"curves.png", "tensorboard"} < {path.name for path in workdir.iterdir()}


def test_remote_run_resumes_from_legacy_checkpoint_layout(bucket, tmp_path):
    assert run_cli(*build_tiny_arguments(tmp_path / "legacy"), "--time-limit", 0) == 0
    for path, content in read_directory(tmp_path / "legacy").items():
        if path.name not in ("commit_success.txt", ".lock"):
            bucket.objects[f"run/{path.relative_to(tmp_path / 'legacy')}"] = content
    bucket.objects["run/newest-checkpoint.txt"] = b"1"
    bucket.objects["run/checkpoints/2/commit_success.txt"] = b"incomplete upload"
    assert run_cli(*build_tiny_arguments(RUN_URL), "--time-limit", 0) == 0
    assert read_metric(download_run(bucket, tmp_path), "step") == [1, 2]


def test_remote_recipe_resumes_from_stored_config(bucket, tmp_path):
    config_path = write_config(tmp_path, 'extends = "smoke"\n[stages.a]\n[stages.b]')
    overrides = [*TINY, "train.steps=0", "stages.a.train.steps=1"]
    command = ["train", "--workdir", RUN_URL, "--config"]
    assert run_cli(*command, config_path, "--set", *overrides, "--time-limit", 0) == 0
    assert not any(name.startswith("run/stages/b") for name in bucket.objects)
    assert run_cli(*command, f"{RUN_URL}/config.toml") == 0
    workdir = download_run(bucket, tmp_path)
    assert read_run_model(workdir).provenance["stage"] == "b"
    assert_same_weights(workdir, workdir / "stages/a")


def test_remote_tfds_build_round_trip(bucket, tmp_path):
    pair_directory = write_pairs(tmp_path / "pairs")
    command = build_tiny_arguments(tmp_path / "run", "train.steps=0")
    assert run_cli(*command, "data.tfds_dir=gs://bucket/tfds", "--data", pair_directory) == 0
    shutil.rmtree(pair_directory)
    # Resuming succeeds only if the pixels are identical.
    assert run_cli(*command, "--data", "gs://bucket/tfds") == 0


def test_missing_remote_data_is_reported(bucket, tmp_path, assert_cli_error):
    command = [*build_tiny_arguments(tmp_path / "run"), "--data", "gs://bucket/absent"]
    assert_cli_error(command, "bucket/absent", "no such")
