import os
import random
import re
import signal
import socket
import time

import psutil
import pytest

from tests.integration.training import jobs

# A job that a test interrupts has no end of its own, so that a slow test cannot come too late.
SMALL = f"{jobs.NARROW} --training.seq_len 32 --model.dropout 0.1"
ENDLESS = f"{SMALL} --training.steps 100000 --checkpoint.interval 0"
OFTEN = f"{SMALL} --training.steps 100000 --checkpoint.interval 1 --checkpoint.async_mode async"


def ranks_of(job):
    return sorted(psutil.Process(job.pid).children(), key=lambda process: process.pid)


def assert_gone(processes):
    _, alive = psutil.wait_procs(processes, timeout=30)
    assert not [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def assert_same_end(folder, reference, step):
    jobs.assert_identical(*(jobs.read_checkpoint(jobs.step_folder(run, step)) for run in (folder, reference)))


def stop(job):
    """Have a running job save and exit. Returns its last step."""
    ranks_of(job)[0].terminate()
    return int(re.search(r"Stopped after step (\d+)", jobs.finish(job))[1])


def assert_as_if_never_interrupted(folder, step):
    reference = folder / "never interrupted"
    jobs.train(reference, f"{SMALL} --training.steps {step} --checkpoint.interval 0")
    assert_same_end(folder, reference, step)
    assert jobs.curve(folder) == jobs.curve(reference)


def torchrun(folder, options, flags):
    threads = max(1, len(os.sched_getaffinity(0)) // 2)
    return jobs.start_torchrun(folder, f"{options} -m torchtitan.stagewise.train {flags}", OMP_NUM_THREADS=threads)


def test_a_signal_to_the_script_or_to_one_rank_saves_at_the_next_step_and_exits(tmp_path):
    saved = None
    for number, pick in [(signal.SIGTERM, lambda job: job), (signal.SIGUSR1, lambda job: ranks_of(job)[1])]:
        job = jobs.start(tmp_path, ENDLESS)
        assert (f"Resumed step {saved} " if saved else "from scratch") in jobs.read_until(job, "loss:")
        pick(job).send_signal(number)
        saved = int(re.search(r"Stopped after step (\d+)", jobs.finish(job))[1])
        assert jobs.read_checkpoint(jobs.step_folder(tmp_path, saved))["train_state.step"] == saved
        assert jobs.curve(tmp_path)[-1][0] == saved


def test_a_stop_signal_before_the_first_step_is_not_answered_with_a_restart(tmp_path):
    slow = "--experimental.custom_import tests.integration.training.slow_start"
    job = jobs.start(tmp_path, f"--training.steps 1 {slow}", PET_MAX_RESTARTS=3)
    jobs.read_until(job, "starting up")
    job.terminate()
    assert "loss:" not in jobs.finish(job, status=128 + signal.SIGTERM)


def test_a_job_under_nohup_outlives_its_terminal(tmp_path):
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        job = jobs.start(tmp_path, ENDLESS)
    finally:
        signal.signal(signal.SIGHUP, previous)
    jobs.read_until(job, "loss:")
    os.killpg(job.pid, signal.SIGHUP)
    jobs.read_until(job, "step:  6 ")
    assert stop(job) >= 6


def test_a_job_saves_by_the_clock_keeps_a_second_job_out_and_leaves_no_process_after_ctrl_c(tmp_path):
    job = jobs.start(tmp_path, f"{ENDLESS} --checkpoint.interval_seconds 2 --metrics.log_freq 50")
    jobs.read_until(job, "Saved ")
    ranks = ranks_of(job)
    refusal = jobs.train(tmp_path, status=1)
    os.killpg(job.pid, signal.SIGINT)
    assert "Traceback" not in jobs.finish(job, status=130)
    assert refusal.count(f"another running job (process {ranks[0].pid} ") == 1
    assert_gone(ranks)


@pytest.mark.nightly
def test_a_run_killed_five_times_at_random_ends_bit_identical(tmp_path):
    chance = random.Random(0)
    for victim in ("rank 0", "rank 1", "launcher", "all", "rank 0"):
        job = jobs.start(tmp_path, OFTEN)
        jobs.read_until(job, "Saved ")
        time.sleep(chance.uniform(0, 0.3))
        launcher, ranks = psutil.Process(job.pid), ranks_of(job)
        for process in {"rank 0": ranks[:1], "rank 1": ranks[1:], "launcher": [launcher], "all": [launcher, *ranks]}[
            victim
        ]:
            process.kill()
        job.communicate(timeout=120)
        assert job.returncode != 0
        assert_gone(ranks)
    job = jobs.start(tmp_path, OFTEN)
    assert "Resumed step" in jobs.read_until(job, "loss:")
    assert_as_if_never_interrupted(tmp_path, stop(job))


def test_a_job_under_torchrun_heals_itself_after_a_rank_dies(tmp_path):
    job = torchrun(tmp_path, "--standalone --local-addr 127.0.0.1 --nproc-per-node 2 --max-restarts 1", OFTEN)
    jobs.read_until(job, "step-3: ")
    ranks_of(job)[1].kill()
    jobs.read_until(job, "Resumed step")
    jobs.read_until(job, "loss:")
    assert_as_if_never_interrupted(tmp_path, stop(job))


def test_two_nodes_train_save_and_resume_one_job(tmp_path, narrow_steps):
    for steps in (4, 8):
        with socket.create_server(("127.0.0.1", 0)) as unused:
            endpoint = f"127.0.0.1:{unused.getsockname()[1]}"
        options = {
            "nnodes": 2,
            "rdzv_backend": "c10d",
            "rdzv_endpoint": endpoint,
            "rdzv_id": "job",
            "local_addr": "127.0.0.1",
        }
        threads = max(1, len(os.sched_getaffinity(0)) // 2)
        variables = {f"PET_{name.upper()}": value for name, value in options.items()}
        by_hand = " ".join(f"--{k}={v}" for k, v in options.items())
        flags = f"{jobs.NARROW} --training.steps {steps}"
        if steps == 4:
            nodes = [torchrun(tmp_path, by_hand, flags) for _ in range(2)]
        else:
            nodes = [jobs.start(tmp_path, flags, OMP_NUM_THREADS=threads, **variables) for _ in range(2)]
        outputs = "".join(map(jobs.finish, nodes))
    assert outputs.count("Resumed step 4 ") == 2
    assert_same_end(tmp_path, narrow_steps.folder, 8)


def test_a_killed_job_goes_on_from_its_last_snapshot_as_if_never_stopped(tmp_path):
    flags = f"{ENDLESS} --checkpoint.local_folder nvme --checkpoint.local_interval 2 --checkpoint.async_mode async"
    job = jobs.start(tmp_path, flags)
    jobs.read_until(job, "Took a snapshot of step 4")
    ranks_of(job)[1].kill()
    jobs.finish(job, status=128 + signal.SIGKILL)
    job = jobs.start(tmp_path, flags)
    assert re.search(r"Step \d+ comes from the nodes' snapshots", jobs.read_until(job, "loss:"))
    step = stop(job)
    assert not any((tmp_path / "nvme").iterdir())
    jobs.train(tmp_path / "never interrupted", f"{SMALL} --training.steps {step} --checkpoint.interval 0")
    assert_same_end(tmp_path, tmp_path / "never interrupted", step)


def test_a_killed_rank_is_named_though_its_peer_has_failed_before_the_launcher_looks(tmp_path):
    job = jobs.start(tmp_path, ENDLESS, PET_MONITOR_INTERVAL=2)
    jobs.read_until(job, "loss:")
    ranks = ranks_of(job)
    job.send_signal(signal.SIGSTOP)
    ranks[1].kill()
    while any(rank.status() != psutil.STATUS_ZOMBIE for rank in ranks):
        time.sleep(0.05)
    job.send_signal(signal.SIGCONT)
    assert "Rank 1 was ended by SIGKILL" in jobs.finish(job, status=128 + signal.SIGKILL)
