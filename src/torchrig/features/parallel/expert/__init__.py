"""Expert parallelism: each rank holds some experts, and tokens go to them by all-to-all."""
