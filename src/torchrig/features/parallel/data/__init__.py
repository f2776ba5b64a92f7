"""Data parallelism: DDP, ZeRO-1, FSDP2 and nn.DataParallel."""
