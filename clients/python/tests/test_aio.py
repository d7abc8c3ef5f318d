import asyncio
import functools

import pytest

from stockade import aio


def in_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    return run


@in_loop
async def test_more_runs_than_the_server_takes_at_once_all_finish():
    async with await aio.session() as session:
        results = await asyncio.gather(*(session.run(["echo", str(it)]) for it in range(400)))
    assert [int(it.stdout) for it in results] == list(range(400))


@in_loop
async def test_cancelling_a_task_kills_its_command(tmp_path):
    started = asyncio.Event()

    async def on_output(stream, data):
        started.set()

    async with aio.Client(audit=tmp_path / "log") as client:
        argv = ["sh", "-c", "echo up; exec sleep 600"]
        task = asyncio.create_task(client.run(argv, on_output=on_output))
        await started.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert '"signal":9' in (tmp_path / "log").read_text().splitlines()[-1]


@in_loop
async def test_a_coroutine_can_approve(approvable):
    target, argv, options = approvable

    async def approve(asked):
        return asked == target

    assert (await aio.run(argv, **options)).returncode == 1
    assert (await aio.run(argv, approve=approve, **options)).returncode == 0


@in_loop
async def test_a_conflict_stops_a_stage_from_being_applied(project, tmp_path):
    stage = aio.stage(tmp_path / "tmp/stage")
    await aio.run(["tee", "file"], input="staged", stage=stage, check=True)
    assert "+staged" in (await stage.diff())[0]["diff"]
    (project / "file").write_text("mine")
    assert len((await stage.apply())["conflicts"]) == 1
    await stage.discard()
    assert (project / "file").read_text() == "mine"
