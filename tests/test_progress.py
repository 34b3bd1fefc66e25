import itertools

from pdfnet_jax.progress import create_progress_bar


def test_progress_logs_remaining_time_as_plain_lines(monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr("tqdm.std.time", lambda: clock[0])
    with create_progress_bar(description="scenes", unit="image", total=2):
        for _ in create_progress_bar(
            itertools.repeat(None, 25), description="a", unit="window", total=25
        ):
            clock[0] += 1
    assert capsys.readouterr().err == (
        "a: 10/25 windows, 00:10 elapsed, 00:15 remaining\n"
        "a: 20/25 windows, 00:20 elapsed, 00:05 remaining\n"
    )


def test_progress_is_silent_for_short_work(capsys):
    assert list(create_progress_bar(range(3), description="a", unit="window")) == [0, 1, 2]
    assert capsys.readouterr().err == ""
