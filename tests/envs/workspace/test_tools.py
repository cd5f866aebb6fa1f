"""A workspace's tools, its files, and whose fault a failure is."""

import asyncio

import psutil
import pytest

from ramet import ConfigError
from support.project import eventually
from support.rollouts import tool_call
from support.workspaces import needs_bubblewrap, play, playing, python, results, sandboxes, shell

pytestmark = needs_bubblewrap


def length(answer, row):
    return len(answer)


def rewarded(**workspace):
    return {"reward": f"{__file__}:length", "workspace": workspace}


def test_files_last_for_the_episode_and_failures_are_the_models_to_read(tmp_path):
    (tmp_path / "given.txt").write_text("folder ")
    (tmp_path / "both.txt").write_text("folder")
    files = {"both.txt": "row ", "bin/run": "#!/bin/sh\necho ran", "absent": None}
    completion = play(
        rewarded(files=tmp_path, max_output_chars=100),
        shell("cat given.txt both.txt; bin/run; echo new > given.txt; ls; whoami"),
        python("print(open('given.txt').read().strip()); raise SystemExit('broken')"),
        shell("seq 1000"),
        shell("printf '\\377' > /dev/stderr; kill -SEGV $$"),
        shell("true") + tool_call("shell", code="true") + shell("\0"),
        workspace_files=files,
    )
    given, failed, long, crashed, silent, misnamed, unpassable = results(completion)
    assert given == "folder row ran\nbin\nboth.txt\ngiven.txt\nuser\n"
    assert failed == "new\nbroken\n[The program exited with status 1.]"
    assert long.startswith("1\n2\n") and long.endswith("999\n1000\n") and "of 3893 bytes is left out" in long
    assert len(long) < 150
    assert crashed == "\ufffd\n[The program exited with status 139 (Segmentation fault).]"
    assert (silent, misnamed) == ("[no output]", "Error: wrong arguments for shell: it takes only command, a string")
    assert "no NUL" in unpassable
    assert (completion.reward, completion.tool_errors) == (4, 2)
    assert (tmp_path / "given.txt").read_text() == "folder "


@pytest.mark.slow
def test_a_program_that_is_stopped_is_scored_even_past_the_episodes_timeout():
    async def main():
        async with playing(rewarded(timeout_s=0.25, tools=["shell"]), timeout_s=0.6) as player:
            return await player.play(shell("echo before; sleep 30"), python("print(1)"))

    completion = asyncio.run(main())
    stopped, unknown = results(completion)
    assert stopped.endswith("[The program was stopped at the time limit.]") and "python" in unknown
    assert completion.reward == 4


@pytest.mark.slow
def test_programs_queue_for_a_slot_without_a_timeout_or_a_broken_barrier(caplog):
    async def main():
        section = {"workspace": {"check": "test -s /workspace/span", "num_processes": 1}}
        async with playing(section, timeout_s=0.5) as player:
            span = "date +%s.%N; sleep 0.15; date +%s.%N | tee span"
            return await player.group(shell(span), count=4)

    completions = asyncio.run(main()).completions
    times = [time for span in sorted(results(each)[0].split() for each in completions) for time in span]
    assert times == sorted(times) and [each.reward for each in completions] == [1] * 4
    assert "kept a batch waiting" not in caplog.text


def test_programs_that_run_together_have_cpus_of_their_own():
    async def main():
        async with playing(rewarded()) as player:
            return await player.group(shell("grep Cpus_allowed_list /proc/self/status"), count=len(cpus[:2]))

    cpus = sorted(psutil.Process().cpu_affinity())
    assert [int(results(each)[0].split()[1]) for each in asyncio.run(main()).completions] == cpus[:2]


def test_a_sandbox_that_dies_is_an_outage_and_its_episode_is_played_again():
    kills = []

    def killing_once():
        if not kills:
            kills.extend(sandboxes())
            supervisor = kills[0].children()[0]
            supervisor.kill()
            assert eventually(lambda: kills[0].status() == psutil.STATUS_ZOMBIE)
        return "Done"

    async def main():
        async with playing({"workspace": {"check": "test -e /workspace/a"}}) as player:
            lost = await player.play(shell("touch a"), killing_once)
            kills.clear()
            return lost, await player.group(shell("touch a"), killing_once, attempts=2)

    lost, retried = asyncio.run(main())
    assert (lost.reward, lost.fault) == (None, "infrastructure") and "sandbox of a workspace failed" in lost.error
    assert (retried.completions[0].reward, retried.metrics["num_infrastructure_retries"]) == (1, 1)


def test_a_cancelled_episode_leaves_no_process_and_no_descriptor():
    def is_sleeping():
        return any(child.name() == "sleep" for each in sandboxes() for child in each.children(recursive=True))

    async def main():
        async with playing(rewarded()) as player:
            before = psutil.Process().num_fds()
            episode = asyncio.create_task(player.play(shell("sleep 30; true")))
            assert await asyncio.to_thread(eventually, is_sleeping)
            started = sandboxes()[0].children(recursive=True)
            episode.cancel()
            await asyncio.wait([episode])
            assert not [each for each in started if each.is_running()]
            assert psutil.Process().num_fds() <= before

    asyncio.run(main())


def test_a_rows_bad_files_are_a_fault_of_the_data():
    cases = [{"../a": ""}, {"/a": ""}, {"a": "", "a/b": ""}, {"a": 1}, ["a"], {"a": "x" * (2 << 20)}]

    async def main():
        async with playing(rewarded(disk_mib=1)) as player:
            return [await player.play(shell("true"), workspace_files=files) for files in cases]

    complaints = ["plain relative", "plain relative", "a file too", "file's text", "an object", "exceed"]
    for completion, complaint in zip(asyncio.run(main()), complaints, strict=True):
        assert completion.fault == "data" and complaint in completion.error


def test_without_a_working_sandbox_it_refuses_to_start(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match=r"env\.main\.workspace: .*no `bwrap` on the PATH"):
        play(rewarded())
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(ConfigError, match=r"env\.main\.workspace: .*No permissions to create new namespace"):
        play(rewarded())
