"""What the commands of `gpuyard` share."""

import click

EXIT_INTERRUPTED = 130
# Flags after the first word belong to the job's own command.
PASS_THROUGH = {"allow_interspersed_args": False}

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
job_argument = click.argument("job_id", metavar="JOB", type=click.IntRange(min=1))
