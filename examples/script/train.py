"""An ordinary training script, which knows nothing of torchrig: a small GPT on generated text."""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

VOCAB = 256
TOKENS = 64


class GPT(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCAB, width)
        self.positions = nn.Embedding(TOKENS, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCAB)

    def forward(self, ids: Tensor) -> Tensor:
        length = ids.shape[1]
        hidden = self.tokens(ids) + self.positions(torch.arange(length, device=ids.device))
        mask = torch.ones(length, length, dtype=torch.bool, device=ids.device).triu(1)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(self.norm(hidden))


def generate_text(samples: int, *, is_held_out: bool = False) -> TensorDataset:
    """Each sample counts upwards from a random start, in steps of a random size.

    Only held-out samples start at an odd number, so that none of them is trained on.
    """
    start = 2 * torch.randint(VOCAB // 2, (samples, 1)) + int(is_held_out)
    stride = torch.randint(1, 8, (samples, 1))
    ids = (start + stride * torch.arange(TOKENS + 1)) % VOCAB
    return TensorDataset(ids[:, :-1], ids[:, 1:])


def compute_loss(model: nn.Module, batch: list[Tensor], device: torch.device) -> Tensor:
    ids, targets = (tensor.to(device) for tensor in batch)
    return F.cross_entropy(model(ids).flatten(0, 1), targets.flatten())


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--accumulate", type=int, default=2)
    parser.add_argument("--fused", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = GPT(width=128, layers=2).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, fused=args.fused or None)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    data = generate_text(args.steps * args.accumulate * args.batch)
    batches = iter(DataLoader(data, args.batch, shuffle=True))
    held_out = DataLoader(generate_text(64, is_held_out=True), 32)

    for step in range(1, args.steps + 1):
        for _ in range(args.accumulate):
            (compute_loss(model, next(batches), device) / args.accumulate).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 25 == 0:
            with torch.no_grad():
                losses = [compute_loss(model, batch, device) for batch in held_out]
            print(f"step {step}: held-out loss {torch.stack(losses).mean():.3f}")
        if step % 40 == 0:
            Path("checkpoints").mkdir(exist_ok=True)
            torch.save(model.state_dict(), "checkpoints/last.pt")


if __name__ == "__main__":
    main()
