"""What a real Slurm cannot be made to show. tests/system/same_as_slurm has the rest."""

import base64
import json
import random
from datetime import timedelta
from itertools import permutations

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from agents.protocol.messages import FEATURES, SIGNALS
from agents.protocol.slurm_syntax import hostlist, hostranges
from portal.jobs.models import Job
from portal.slurm_commands import sacct, scancel, sinfo, squeue
from portal.slurm_commands.commands import COMMANDS


@pytest.mark.parametrize(
    ("cause", "code", "shown"),
    [
        ("time_limit", 143, "TIMEOUT|0:0\nCANCELLED|0:15\n"),
        ("host_memory", 137, "OUT_OF_MEMORY|0:125\nOUT_OF_MEMORY|0:125\n"),
        ("lost", None, "NODE_FAIL|0:0\nCANCELLED|0:0\n"),
        ("launch_error", None, "FAILED|0:53\nCANCELLED|0:53\n"),
        ("exit", 137, "FAILED|137:0\nFAILED|137:0\n"),
    ],
)
def test_each_way_to_end_has_slurms_state(lab, run, cause, code, shown):
    agent, job = lab.agent(), lab.submit()
    agent.start(job)
    agent.end(job, code, cause)
    assert run(f"sacct -nP -o state,exitcode -j {job.pk}").stdout == shown


def test_other_people_see_nothing_of_a_jobs_inside(lab, run):
    lab.agent()
    script = {"job.sh": {"path": "/hidden/job.sh", "base64": base64.b64encode(b"true").decode()}}
    assert run("sbatch job.sh").needs_file == "job.sh"
    run("sbatch -J n --comment hidden -o hidden job.sh hidden", files=script, dir="/hidden")
    names = ",".join(field.names.split()[0] + ":" for field in squeue.FIELDS)
    for line in (f"squeue -O {names}", "scontrol -d show job", "sacct -a -o all"):
        assert "hidden" in run(line).stdout
        assert "hidden" not in (seen := run(line, lab.api(lab.teammate))).stdout + seen.stderr
        assert "owner" in seen.stdout


def test_a_command_cannot_drive_the_terminal_or_pass_for_another_line(lab, run):
    lab.agent()
    job = lab.submit(command="echo \x1b[2J\nWorkDir=/forged")
    shown = run(f"scontrol show job {job.pk}", lab.api(lab.admin)).stdout
    assert "Command=echo \\x1b[2J WorkDir=/forged\n" in shown


def test_an_empty_variable_cancels_nothing_and_an_admins_filter_only_their_own(lab, run):
    lab.agent()
    job = lab.submit(name="a", held=True)
    for line in ("scancel --me -n ''", "scancel -u owner ''", "scancel -u ''"):
        assert run(line).exit_code == 1
    assert run("scancel -n a", lab.api(lab.admin)).exit_code == 0
    assert run("squeue -ho %t").stdout == "PD\n"
    run("scancel -u owner", lab.api(lab.admin))
    assert run(f"sacct -nPXj {job.pk} -o state").stdout == "CANCELLED\n"


def test_cancelling_what_waits_spares_a_job_that_starts_meanwhile(lab, run, monkeypatch):
    lab.agent(gpus=1)
    for _ in range(2):
        run("sbatch -G1 --wrap true")
    act = scancel.bulk.act
    monkeypatch.setattr(scancel.bulk, "act", lambda *given: (lab.tick(), act(*given)))
    run("scancel -t PD")
    assert run("squeue -t all -S i -ho %t").stdout == "R\nCA\n"


def test_a_repeated_request_submits_and_signals_once(lab, run):
    agent = lab.agent()
    (number,) = {run("sbatch --parsable --wrap true", key="one").stdout for _ in range(2)}
    lab.tick()
    for key in ("two", "two", "three"):
        run(f"scancel -s USR1 {number}", key=key)
    assert [each.name for each in agent.wish(Job.objects.get(pk=number)).signals] == ["USR1"] * 2


def test_a_signal_is_for_one_attempt(lab, run):
    agent, job = lab.agent(), lab.submit()
    agent.start(job)
    run(f"scontrol requeue {job.pk}")
    agent.end(job, 143, "requeue")
    lab.wait(5, job)
    assert (job.attempts.count(), agent.wish(job).signals) == (2, ())


def test_an_older_agent_is_not_sent_what_it_would_ignore(lab, run):
    lab.agent(features=tuple(set(FEATURES) - {SIGNALS}))
    done = run(f"scancel -s USR1 {lab.submit().pk}")
    assert (done.exit_code, "too old" in done.stderr) == (1, True)


def test_times_are_read_and_written_in_the_shells_zone(lab, run):
    lab.agent()
    job, shell = lab.submit(held=True), {"zone": "Asia/Tokyo", "utc_offset_s": 9 * 3600}
    run(f"scontrol update job={job.pk} starttime=2040-01-01T09:00", **shell)
    run(f"scontrol release {job.pk}")
    assert run("squeue -ho %S").stdout == "2040-01-01T00:00:00\n"
    assert run("squeue -ho %S", **shell).stdout == "2040-01-01T09:00:00\n"


def test_an_ended_job_leaves_squeue_after_five_minutes_but_not_sacct(lab, run):
    agent, job = lab.agent(), lab.submit()
    agent.end(job)
    assert run("squeue -h -t all -o %T").stdout == "COMPLETED\n"
    Job.objects.update(ended_at=timezone.now() - timedelta(minutes=6))
    assert run("squeue -h -t all").stdout == ""
    assert run("sacct -nPX -S now-1hour -o state").stdout == "COMPLETED\n"


def test_scontrol_updates_a_waiting_array_a_running_job_and_a_node(lab, run):
    agent, first = lab.agent(), lab.submit()
    agent.start(first)
    array = run("sbatch --parsable -H -a 0-3 --wrap true").stdout.strip()
    said = f"ArrayTaskThrottle=2 Nice=7 Gres=gpu:a100:2 Dependency=afterany:{first.pk}"
    assert run(f"scontrol update JobId={array} {said}").stderr == ""
    run(f"scontrol release {array}")
    assert run(f"scontrol update job={first.pk} JobName=epoch-3").stderr == ""
    assert run("squeue -S i -ho '%j %K %y %b %E'").stdout.splitlines() == [
        "epoch-3 N/A 0 gres:gpu:1 (null)",
        f"wrap 0-3%2 7 gres:gpu:a100:2 afterany:{first.pk}(unfulfilled)",
    ]
    run("scontrol update NodeName=n1 State=DRAIN Reason=fan", lab.api(lab.admin))
    assert run("sinfo -ho '%T %E'").stdout == "draining fan\n"


def test_json_has_the_jobs_and_nodes(lab, run):
    lab.agent()
    job = lab.submit()
    of = {name: json.loads(run(f"{name} --json").stdout) for name in ("squeue", "sacct", "sinfo")}
    assert (of["squeue"]["jobs"][0]["job_id"], of["sacct"]["jobs"][0]["State"]) == (
        job.pk,
        "RUNNING",
    )
    assert of["sinfo"]["nodes"][0]["gres_used"] == "gpu:a100:1(IDX:0)"


def test_no_listing_makes_more_queries_for_more_jobs(lab, run):
    lab.agent(gpus=8)

    def queries():
        for flags in ("-G1", "-G1 -a 0-1", "-H -a 0-5", "-d singleton", "-d afterok:{}"):
            run(f"sbatch {flags.format(lab.submit(gpus=0).pk)} --wrap true")
        lab.tick()
        with CaptureQueriesContext(connection) as made:
            for line in ("squeue -o %all", "sacct -o all", "scontrol -d show job", "sinfo -o %all"):
                assert run(line).exit_code == 0
        return len(made)

    assert queries() >= queries()


def test_odd_words_get_an_answer_and_no_crash(lab, run):
    lab.agent()
    number, chance = lab.submit(array={"indices": [0, 1]}).pk, random.Random(0)
    options = f"{sacct.OPTIONS} {scancel.OPTIONS} {sinfo.OPTIONS} {squeue.OPTIONS}".split()
    flags = sorted({f"--{word.rstrip('=?').partition(',')[0]}" for word in options})
    odd = [
        "",
        "-",
        "--",
        "%",
        "[",
        "a[9-1]",
        "é",
        "9" * 30,
        "0",
        "%9999999999j",
        f"{number}_[",
        "=",
    ]
    odd += [str(number), f"{number}_1.batch", "now+999999999weeks", "0001-01-01", "show", "job"]
    for _ in range(100):
        line = [chance.choice([*COMMANDS]), chance.choice(flags + odd), *chance.choices(odd, k=2)]
        assert run(line[: chance.randint(2, 4)]).exit_code in (0, 1), line


def test_a_compressed_list_of_hosts_expands_to_the_same():
    every = [stem + digits for stem in ("a", "b-") for digits in ("", "8", "9", "09", "10", "010")]
    for names in map(list, permutations(every, 3)):
        assert hostlist.expand(hostranges.compress(names)) == names


def test_a_share_shows_as_shards(lab, run):
    agent, job = lab.agent(gpus=2), lab.submit(gpus=0.3)
    agent.start(job)
    index = job.attempts.get().workers.get().claims.get().gpu.index
    assert run("sbatch -H --gres=mps:50 --wrap true").exit_code == 0
    assert sorted(run("squeue -h -o %b").stdout.split()) == ["gres:shard:3", "gres:shard:4"]
    asked, held = run(f"sacct -XnP -o reqtres,alloctres -j {job.pk}").stdout.split("|")
    assert ("gres/shard=3" in asked, "gres/shard:a100=3" in held) == (True, True)
    assert "gres/gpu" not in asked + held
    assert f"GRES=shard:a100:3(IDX:{index})" in run(f"scontrol -d show job {job.pk}").stdout
    used = f"gpu:a100:1(IDX:{index}),shard:a100:3(IDX:{index})"
    assert run("sinfo -h -p default -O gresused:").stdout.strip() == used
