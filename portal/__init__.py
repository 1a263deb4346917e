"""The Django project. Internal: programs use REST, the commands or the `gpuyard` client."""
