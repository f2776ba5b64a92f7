"""The tiny training script that `script` measures when the config names no command."""

import itertools

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

if __name__ == "__main__":
    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    data = TensorDataset(torch.randint(512, (2**15, 32)), torch.randint(10, (2**15,)))
    layers = [nn.Embedding(512, 32), nn.Flatten(), nn.Linear(1024, 512), nn.GELU()]
    model = nn.Sequential(*layers, nn.Linear(512, 10)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for loader in itertools.repeat(DataLoader(data, batch_size=64, shuffle=True)):
        for tokens, labels in loader:
            nn.functional.cross_entropy(model(tokens.to(device)), labels.to(device)).backward()
            optimizer.step()
            optimizer.zero_grad()
