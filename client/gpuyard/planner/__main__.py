"""`python -m gpuyard.planner`: for jobs, whose PATH may not hold the `gpuyard` command."""

from gpuyard.cli import main

main()
