"""What the command line prints for people."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timezone
from typing import Any

from gpuyard.console import echo, table
from gpuyard.fields import FLAGS
from gpuyard.job import Job
from gpuyard.units import format_duration, format_range, format_roughly, format_wait


def jobs(found: Sequence[Job]) -> None:
    rows = (
        (job.id, job.name, job.data["owner"], job.state, _gpus(job), _elapsed(job), job.reason)
        for job in found
    )
    table(("ID", "NAME", "OWNER", "STATE", "GPUS", "TIME", "REASON"), rows)


def status(job: Job) -> None:
    data = job.data
    rows: list[tuple[str, object]] = [
        ("Job", f"{job.id} {job.name}"),
        ("Owner", f"{data['owner']} ({data['team']})"),
        ("State", job.state),
        ("Reason", job.reason),
        ("Sweep", data["parent"]),
        ("Estimated start", _local(data["estimated_start"])),
        ("Likely start", _likely(data) or None),
        *_lengths(job),
        ("Exit code", job.exit_code),
        ("Command", data["spec"].get("command")),
        ("GPUs", _gpus(job)),
        *_gpu_use(job),
        *((name.title(), _local(data[f"{name}_at"])) for name in ("submitted", "started", "ended")),
        ("Time", _elapsed(job) or None),
    ]
    if allowed := data["spec"].get("continuations"):
        rows.append(("Continuations", f"{data['continuations_used']} of {allowed} used"))
    for attempt in data["attempts"]:
        where = ", ".join(slot["node"] for slot in attempt["placement"])
        where = f" on {where}" if where else ""
        shares = [slot.get("gpu_share", 1) for slot in attempt["placement"]]
        where += f" with {shares[0]} of a GPU" if shares and shares[0] < 1 else ""
        where += f" as Slurm's job {number}" if (number := attempt["slurm_job_id"]) else ""
        if len(attempt["placement"]) > 1 and (rank := attempt.get("failed_worker")) is not None:
            where += f". {attempt['placement'][rank]['node']} failed first (--worker {rank})"
        rows.append((f"Attempt {attempt['number']}", f"{attempt['outcome'] or 'under way'}{where}"))
    table(("", ""), [row for row in [*rows, ("Page", job.url)] if row[1] is not None])


def other_log_hint(job: Job) -> str:
    """Where the cause is, if that is not in the first node's log."""
    attempt = job.data["attempts"][-1] if job.data["attempts"] else {}
    if not (rank := attempt.get("failed_worker")) or not attempt["placement"]:
        return ""
    node = attempt["placement"][rank]["node"]
    return f"{node} failed first. Its output: gpuyard logs {job.id} --worker {rank}"


def _gpu_use(job: Job) -> list[tuple[str, object]]:
    found = job.efficiency() if job.data["started_at"] else {}
    rows: list[tuple[str, object]] = []
    if share := found.get("share"):
        means = {"driver": ", kept by the driver", "watchdog": ", kept by the watchdog"}
        kept = {**means, "nothing": ", not enforced"}.get(share["kept_by"], "")
        what = "simulated GPU" if share["is_simulated"] else "GPU"
        rows.append(("Share", f"{share['memory_mib'] / 1024:.1f} GiB of {what} memory{kept}"))
    used = []
    if (utilization := found.get("utilization")) is not None:
        used.append(f"{utilization:.0f}% utilization")
    if (peak := found.get("peak_memory_mib")) is not None:
        used.append(f"at most {peak / 1024:.1f} GiB of GPU memory")
    rows.append(("Efficiency", ", ".join(used) or None))
    if less := found.get("suggested_share"):
        flags = f"--shared-gpu-memory {less['shared_gpu_memory_gib']}G"
        flags += f", or --gpus {less['gpus']} on GPUs of this size"
        rows.append(("Next time", f"A share would have done: {flags}"))
    return rows


def quotas(found: Sequence[dict[str, Any]]) -> None:
    def part(used: object, most: object) -> str:
        return str(used) if most is None else f"{used} of {most}"

    rows = []
    for row in found:
        held, budget, limit_s = row["held_by_type"], row["budget"], row["max_time_limit_s"]
        by_type = (f"{part(held.get(k, 0), n)} {k}" for k, n in row["max_by_type"].items())
        gpus = ", ".join([part(row["held_gpus"], row["max_gpus"]), *by_type])
        left = budget and f"{budget['left']:,.1f} of {budget['amount']:,.10g}"
        queued = part(row["queued_jobs"], row["max_queued_jobs"])
        longest = limit_s and format_duration(limit_s)
        rows.append(
            (
                f"{row['kind']} {row['name']}",
                gpus,
                row["guaranteed_gpus"],
                queued,
                longest or "",
                left or "",
            )
        )
    table(("", "GPUS HELD", "GUARANTEED", "QUEUED", "LONGEST RUN", "BUDGET LEFT"), rows)


def _lengths(job: Job) -> Iterator[tuple[str, object]]:
    may_look = "command" in job.data["spec"] and not job.is_sweep
    if may_look and job.state in ("queued", "running"):
        speed = job.speed()
        if (seconds := speed["time_left_s"]) is not None:
            yield "Time left", f"about {format_duration(seconds, parts=2)}"
        yield "Expected length", _length(speed)


def _length(answer: dict[str, Any]) -> str | None:
    if not (length := answer.get("expected_length")):
        return None
    usual, least, most = (
        format_roughly(length[f"{n}_s"]) for n in ("usual", "shortest", "longest")
    )
    return f"about {usual} ({least} to {most}, going by earlier jobs)"


def why(answer: dict[str, Any]) -> str:
    head = f"Job {answer['id']}: {answer['state']}. {answer['reason']['text']}"
    return "\n".join([head, *_advice(answer)])


def dry_run(answer: dict[str, Any]) -> str:
    lines = [
        f"Line {each['line'] or '-':<3} {each['status']:<8} {each['text']}"
        for each in answer["directives"]
    ]
    lines, reason = [*lines, *answer["warnings"], "It would be accepted."], answer["reason"]
    if reason["code"] == "starts_now":
        lines.append(reason["text"])
    elif reason["code"] != "submitted":
        lines += [f"It would wait. {reason['text']}", *_advice(answer)]
    if length := _length(answer):
        lines.append(f"Expected length: {length}.")
    return "\n".join(lines)


def _advice(answer: dict[str, Any]) -> Iterator[str]:
    if start := answer["estimated_start"]:
        limits = ", if jobs use their whole time limits" * answer["rests_on_time_limits"]
        yield f"Estimated start: {_from_now(start)} ({_local(start)}){limits}."
        if likely := _likely(answer):
            yield f"Four times in five, such a job starts {likely}."
        if (past := answer["accuracy"])["jobs"]:
            good = f"{past['share_within_tolerance']:.0%} were close"
            if (held := past.get("share_within_range")) is not None:
                good = f"{held:.0%} of the starts were in their range"
            error = format_duration(past["median_error_s"], parts=2)
            yield f"Past estimates were off by {error} at the median, and {good}."
    elif answer["no_estimate"]:
        yield f"No estimate. {answer['no_estimate']['text']}"
    if answer["suggestions"]:
        yield "To start sooner:"
    for suggestion in answer["suggestions"]:
        when = "now" if suggestion["starts_now"] else _from_now(suggestion["estimated_start"])
        when += f" (likely {likely})" if (likely := _likely(suggestion)) else ""
        yield f"  {suggestion['text']}: {when}"
        if "id" in answer:
            yield f"    gpuyard edit {answer['id']} {_as_flags(suggestion['change'])}"


def _as_flags(change: dict[str, Any]) -> str:
    words = []
    for name, value in change.items():
        unit = {"s": "s", "mib": "M", "gib": "G"}.get(name.rpartition("_")[2], "")
        text = ",".join(value) if isinstance(value, list) else f"{value}{unit}"
        words += [FLAGS[name].names.split()[-1], *([] if value is True else [text])]
    return shlex.join(words)


def _from_now(text: str) -> str:
    return format_wait(_seconds_until(text))


def _likely(answer: dict[str, Any]) -> str:
    ends = [answer.get(f"estimated_start_{end}") or "" for end in ("earliest", "latest")]
    return format_range(*map(_seconds_until, ends)) if all(ends) else ""


def _seconds_until(text: str) -> float:
    return (moment(text) - datetime.now(timezone.utc)).total_seconds()


def node_state(node: dict[str, Any]) -> str:
    is_out = node["fault"] or node["drain_reason"]
    return "drained" if is_out and node["state"] == "online" else str(node["state"])


def nodes(found: Sequence[dict[str, Any]]) -> None:
    rows = []
    for node in found:
        gpus = node["gpus"]
        types = ", ".join(f"{n} {name}" for name, n in Counter(gpu["type"] for gpu in gpus).items())
        holders = sorted({job for gpu in gpus for job in gpu["jobs"]})
        states = Counter(gpu["state"] for gpu in gpus)
        out = ", ".join(f"{n} {s}" for s, n in states.items() if s not in ("free", "held"))
        label = types + (" (simulated)" if node["simulated"] else "")
        where = node["name"], node_state(node), node["rack"]
        agent = node.get("agent_version", "")
        if node.get("agent_is_behind"):
            agent = f"{agent or '0.1.0'} (behind)"
        parts = round(sum(gpu.get("free_share", 0) for gpu in gpus if gpu["state"] == "held"), 3)
        free = f"{states['free']} + {parts:g}" if parts else states["free"]
        jobs = " ".join(map(str, holders))
        rows.append((*where, label, free, jobs, out, agent, node.get("sharing", "")))
    table(("NAME", "STATE", "RACK", "GPUS", "FREE", "JOBS", "OUT OF USE", "AGENT", "SHARED"), rows)
    if any(node.get("agent_is_behind") for node in found):
        echo(
            "An admin upgrades an agent that is behind with the command on the Nodes page.",
            err=True,
        )


def templates(found: Sequence[dict[str, Any]]) -> None:
    rows = (
        (
            t["id"],
            t["name"],
            t["owner"],
            " ".join(f"{p['name']}={p['default'] or ''}" for p in t["parameters"]),
        )
        for t in found
    )
    table(("ID", "NAME", "OWNER", "PARAMETERS"), rows)


def usage_totals(rows: Iterable[dict[str, str]]) -> list[dict[str, Any]]:
    hours: dict[tuple[str, str], float] = defaultdict(float)
    job_ids = defaultdict(set)
    for row in rows:
        hours[row["team"], row["owner"]] += float(row["gpu_hours"])
        job_ids[row["team"], row["owner"]].add(row["job"])
    return [
        {
            "team": team,
            "owner": owner,
            "jobs": len(job_ids[team, owner]),
            "gpu_hours": round(total, 6),
        }
        for (team, owner), total in sorted(hours.items())
    ]


def usage(totals: Sequence[dict[str, Any]]) -> None:
    total = {name: sum(row[name] for row in totals) for name in ("jobs", "gpu_hours")}
    rows = (
        (row["team"], row["owner"], row["jobs"], f"{row['gpu_hours']:,.2f}")
        for row in [*totals, {"team": "Total", "owner": "", **total}]
    )
    table(("TEAM", "USER", "JOBS", "GPU-HOURS"), rows)


def accounting(report: dict[str, Any]) -> None:
    figures = ("held_gpu_hours", "used_gpu_hours", "energy_kwh", "cost")
    rows = (
        (row["team"], row["user"], *("" if row[f] is None else f"{row[f]:,.2f}" for f in figures))
        for row in [*report["results"], {"team": "Total", "user": "", **report["total"]}]
    )
    echo(f"From {report['since']} through {report['until']}.")
    table(("TEAM", "USER", "GPU-HOURS", "USED", "KWH", "COST"), rows)


def _gpus(job: Job) -> str:
    counts = job.data["spec"]["gpus"]
    if gib := job.data["spec"].get("shared_gpu_memory_gib"):
        return f"{round(gib, 2):g} GiB of one"
    return " or ".join(map(str, counts)) if isinstance(counts, list) else str(counts)


def moment(text: str) -> datetime:
    return datetime.fromisoformat(text.replace("Z", "+00:00"))


def _local(text: str | None) -> str | None:
    return f"{moment(text).astimezone():%Y-%m-%d %H:%M:%S %Z}" if text else None


def _elapsed(job: Job) -> str:
    seconds = job.data["elapsed_s"]
    return "" if seconds is None else format_duration(seconds, parts=2)
