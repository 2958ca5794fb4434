"""Run by torchrun: two steps of DDP and of FSDP2 must match one process on the whole batch."""

import copy

import torch
from support import DEVICE, ON_GPU, assert_within
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lstm_triton


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = lstm_triton.LSTM(5, 20, bidirectional=True), nn.Linear(20, 1)
        self.recurrent = lstm_triton.Recurrent(nn.GRUCell(40, 20))

    def forward(self, x):
        return self.head(self.recurrent(self.lstm(x)[0], x.new_zeros(x.shape[1], 20))[0]).square().mean()


def gradients_after_a_step(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(2):
        optimizer.zero_grad()
        model(x).backward()
        optimizer.step()
    return dict(enumerate(p.grad for p in model.parameters()))


def sharded(model):
    mesh = init_device_mesh(next(model.parameters()).device.type, (2,))
    fully_shard(model.lstm, mesh=mesh)
    fully_shard(model.recurrent, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def main():
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    if not ON_GPU:
        import ptxsim

        ptxsim.install()
    for backend, device in (("triton", DEVICE), ("auto", "cpu")):
        for wrap in (nn.parallel.DistributedDataParallel, sharded):
            torch.manual_seed(0)
            model, x = Model().to(device), torch.randn(3, 4, 5).to(device)
            with lstm_triton.use_backend(backend):
                want = gradients_after_a_step(copy.deepcopy(model), x)
                got = gradients_after_a_step(wrap(model), x.chunk(2, 1)[rank])
            if wrap is sharded:  # compare this process's rows
                got = {name: each.to_local() for name, each in got.items()}
                want = {name: each.tensor_split([-(-len(each) // 2)])[rank] for name, each in want.items()}
            assert_within(got, want, 2e-3)
            if rank == 0:
                print(f"{wrap.__name__} on {backend} matches one process", flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
