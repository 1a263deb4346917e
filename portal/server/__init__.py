"""The commands of `gpuyard-server`."""
