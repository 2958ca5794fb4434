"""A two-layer text classifier on padded batches: is a line from Python's help text, or from its source code?"""

import argparse
import inspect
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import lstm_triton


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, 16)
        self.lstm = lstm_triton.LSTM(16, 32, num_layers=2, batch_first=True)
        self.head = nn.Linear(32, 2)

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        _, (h_n, _) = self.lstm(self.embedding(tokens), lengths=lengths)
        return self.head(h_n[-1])  # the top layer's state at each line's own end


def dataset(device: str) -> tuple[Tensor, Tensor, Tensor]:
    texts = ("\n".join(topics.values()), inspect.getsource(argparse))
    lines = [list(dict.fromkeys(filter(None, map(str.strip, text.splitlines()))))[:1000] for text in texts]
    tokens = [torch.tensor(list(line.encode()[:40])) for line in lines[0] + lines[1]]
    labels = torch.tensor([0] * len(lines[0]) + [1] * len(lines[1]))
    lengths = torch.tensor([len(each) for each in tokens])
    return pad_sequence(tokens, batch_first=True).to(device), lengths.to(device), labels.to(device)


def main(steps: int = 100) -> float:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens, lengths, labels = dataset(device)
    held_out, training = torch.randperm(len(labels)).tensor_split([200])
    model = Classifier().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(steps):
        batch = training[torch.randint(len(training), (64,))]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens[batch], lengths[batch]), labels[batch]).backward()
        optimizer.step()
    accuracy = (model(tokens[held_out], lengths[held_out]).argmax(1) == labels[held_out]).float().mean().item()
    print(f"held-out accuracy {accuracy:.0%}")
    return accuracy


if __name__ == "__main__":
    main()
