import gc
import multiprocessing
import os
import pickle
import select
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import stockade

WAITS = ["sh", "-c", "echo up; exec sleep 600"]


def sh(script):
    return ["sh", "-c", script]


def test_a_run_has_the_shape_of_subprocess_run():
    result = stockade.run(
        sh("cat; echo $WORD >&2; exit 3"), input="é", env={"WORD": "w"}, text=True
    )
    assert (result.returncode, result.stdout, result.stderr) == (3, "é", "w\n")
    assert result.report["status"] == "exited"
    data = bytes(range(256)) * 4096
    assert stockade.run([Path("/bin/cat")], input=data).stdout == data


def test_every_outcome_has_the_status_of_the_command_line():
    assert stockade.run(sh("kill -TERM $$")).returncode == 143
    assert stockade.run(WAITS, timeout=0.05).returncode == 124
    assert stockade.run(["no-such-program"]).returncode == 127
    with pytest.raises(subprocess.CalledProcessError, match="refused") as raised:
        stockade.run(["no-such-program"], check=True)
    assert pickle.loads(pickle.dumps(raised.value)).report["error"]["kind"] == "not_found"


def test_widening_takes_a_ceiling(project, tmp_path):
    decoy = project.parent / "decoy"
    policy = {"filesystem": {"read": [decoy]}}
    assert b"No such file" in stockade.run(["cat", decoy]).stderr
    assert stockade.run(["cat", decoy], policy=policy).report["error"]["kind"] == "ceiling"
    ceiling = tmp_path / "ceiling.toml"
    ceiling.write_text('filesystem.read = ["~/decoy"]')
    assert stockade.run(["cat", decoy], policy=policy, ceiling=ceiling).stdout == b"decoy"


def test_any_directory_works_with_a_bounded_number_of_servers(tmp_path):
    for number in range(12):
        (cwd := tmp_path / str(number)).mkdir()
        assert stockade.run(["pwd"], cwd=cwd, text=True).stdout == f"{cwd}\n"
    gc.collect()  # The tracebacks of earlier tests hold servers.
    children = [it.read_text() for it in Path("/proc/self/task").glob("*/children")]
    assert len(" ".join(children).split()) == 8


def test_a_link_that_a_run_made_is_not_a_workspace(tmp_path):
    (tmp_path / "other").mkdir()
    stockade.run(["ln", "-s", tmp_path / "other", "sub"], check=True)
    with pytest.raises(stockade.Error, match="through a link"):
        stockade.run(["true"], cwd="sub")
    stockade.run(["true"], cwd=tmp_path / "other", check=True)


def test_a_change_of_environment_is_seen(monkeypatch):
    for zone in "UTC", "GMT":
        monkeypatch.setenv("TZ", zone)
        assert stockade.run(["printenv", "TZ"], text=True).stdout == zone + "\n"


def test_bad_arguments_leave_the_server_as_it_was(client):
    pid = client.pid
    for failure, args, options in [
        (TypeError, "echo hi", {}),
        (TypeError, ["true"], {"ceiling": "git"}),
        (UnicodeError, ["\udc80"], {}),
        (stockade.Error, [], {}),
        (stockade.Error, ["true"], {"policy": {"filesystm": {}}}),
        (stockade.Error, ["true"], {"input": bytes(16 << 20)}),
    ]:
        with pytest.raises(failure):
            client.run(args, **options)
    assert (client.run(["true"]).returncode, client.pid) == (0, pid)


def test_a_server_that_cannot_start_says_why():
    for _ in range(2):
        with pytest.raises(stockade.Error, match="no-such-ceiling"):
            stockade.run(["true"], ceiling="no-such-ceiling")


def test_threads_get_their_own_answers(client):
    with ThreadPoolExecutor(16) as pool:
        echoed = pool.map(lambda it: int(client.run(["echo", str(it)]).stdout), range(100))
        assert list(echoed) == list(range(100))


def test_output_streams_and_a_callback_can_run_commands(client):
    pieces = []

    def on_output(stream, data):
        pieces.append(data if pieces else client.run(["cat"], input=data).stdout)

    result = client.run(["seq", "500000"], on_output=on_output)
    assert (b"".join(pieces), result.stdout) == (subprocess.check_output(["seq", "500000"]), b"")


def test_a_cancellation_ends_runs_now_and_later(client, project):
    cancel = stockade.Cancellation()
    with pytest.raises(stockade.Cancelled):
        client.run(WAITS, cancel=cancel, on_output=lambda *_: cancel.cancel())
    with pytest.raises(stockade.Cancelled):
        client.run(["touch", "ran"], cancel=cancel)
    assert not (project / "ran").exists()


def test_an_interrupt_kills_the_command(project, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    with stockade.Client(audit=tmp_path / "log") as client, pytest.raises(KeyboardInterrupt):
        try:
            client.run(WAITS, on_output=interrupt)
        finally:
            last = (tmp_path / "log").read_text().splitlines()[-1]
    assert '"signal":9' in last


def test_closing_ends_the_runs_of_other_threads(client):
    started = threading.Event()
    with ThreadPoolExecutor() as pool:
        run = pool.submit(client.run, WAITS, on_output=lambda *_: started.set())
        assert started.wait(60)
        client.close()
        assert "closed" in str(run.exception())


def test_a_dead_server_is_replaced_and_its_sessions_are_not(client):
    session, pid = client.session(), client.pid
    with pytest.raises(stockade.Error, match="status -9"):
        client.run(WAITS, on_output=lambda *_: os.kill(pid, signal.SIGKILL))
    with client.session() as new:
        assert new.run(["true"]).returncode == 0
        with pytest.raises(stockade.Error):
            session.run(["true"])


def test_a_forked_child_gets_a_server_of_its_own(client):
    def child():
        assert client.run(["echo", "child"]).stdout == b"child\n" and client.pid != pid
        with pytest.raises(stockade.Error, match="forked"):
            session.run(["true"])
        session.close()
        client.close()

    session, pid = client.session(), client.pid
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert (process.exitcode, session.run(["true"]).returncode, client.pid) == (0, 0, pid)


def test_runs_die_with_a_killed_caller(project):
    os.mkfifo(project / "fifo")
    context = multiprocessing.get_context("fork")
    caller = context.Process(target=stockade.run, args=(sh("exec sleep 600 > fifo"),))
    caller.start()
    with open(project / "fifo") as fifo:
        caller.kill()
        assert select.select([fifo], [], [], 60)[0] and fifo.read() == ""
    caller.join()


def test_a_session_shares_its_scratch():
    with stockade.session() as session:
        session.run(sh("echo $WORD > ${TMPDIR:-/tmp}/note"), env={"WORD": "kept"}, check=True)
        assert session.run(WAITS, timeout=0.05).returncode == 124
        assert session.run(sh("cat ${TMPDIR:-/tmp}/note")).stdout == b"kept\n"
    with pytest.raises(stockade.Error, match="no such session"):
        session.run(["true"])


@pytest.mark.parametrize("answer", [True, False, "no"])
def test_only_true_approves(approvable, answer):
    (target, argv, options), asked = approvable, []
    options["approve"] = lambda it: asked.append(it) or answer
    with stockade.session(**options) as session:
        for result in stockade.run(argv, **options), session.run(argv):
            denied = [it["target"] for it in result.report["denials"]]
            assert (result.returncode, denied) == ((0, []) if answer is True else (1, [target]))
    assert asked == [target] * 2


def test_staged_writes_land_only_when_applied(project, tmp_path):
    stage = stockade.stage(tmp_path / "tmp/stage")
    stockade.run(sh("echo 1 > a; echo 2 > b"), stage=stage, check=True)
    assert [(Path(it["path"]).name, it["kind"]) for it in stage.diff()] == [
        ("a", "added"),
        ("b", "added"),
    ]
    with pytest.raises(ValueError):
        stage.apply([])
    assert os.listdir(project) == []
    assert len(stage.apply(["a"])["applied"]) == 1
    stage.discard()
    assert os.listdir(project) == ["a"] and not os.path.exists(stage)
