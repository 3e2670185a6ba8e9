"""Behaviour cloning of the next eight actions from the last two observations. It needs `pip install torch`.

python examples/action_chunks.py sample_data/buffer.h5
"""

import sys

import torch

import replaycli
from replaycli.torch import ReplayDataset

HISTORY, CHUNK = 2, 8


def main(path):
    torch.manual_seed(0)
    buffer = replaycli.open(path)
    window = replaycli.Offsets({"observations": range(1 - HISTORY, 1), "actions": range(CHUNK)})
    sampler = replaycli.UniformSampler(
        buffer, fields=["observations", "actions"], window=window, dtype="float32", seed=0
    )
    loader = torch.utils.data.DataLoader(ReplayDataset(sampler, 256), batch_size=None, num_workers=1)

    inputs, outputs = HISTORY * buffer.fields["observations"].size, CHUNK * buffer.fields["actions"].size
    policy = torch.nn.Sequential(torch.nn.Linear(inputs, 64), torch.nn.ReLU(), torch.nn.Linear(64, outputs))
    optimizer, losses = torch.optim.Adam(policy.parameters(), 3e-3), []
    for epoch in range(5):
        losses.append(0.0)
        for batch in loader:
            errors = policy(batch["observations"].flatten(1)).view_as(batch["actions"]) - batch["actions"]
            # Past an episode's end, the last action is only repeated.
            loss = errors[batch["mask/actions"]].square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses[-1] += loss.item() / len(loader)
        print(f"epoch {epoch}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main(sys.argv[1])
