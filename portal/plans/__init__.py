"""Plans: users' models, the searches for their splits, and the jobs that train them."""
