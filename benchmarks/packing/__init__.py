"""How much of a cluster the scheduler fills, on the pod lists of Alibaba's GPU trace."""
