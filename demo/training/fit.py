"""The training loop that every stage shares."""

import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import Optimizer


def fit(
    name: str, loss_at: Callable[[Tensor], Tensor], optimisers: list[Optimizer], steps: int, device: torch.device
) -> None:
    """Minimises `loss_at(progress)`, where progress goes from 0 to 1."""
    parameters = [p for optimiser in optimisers for group in optimiser.param_groups for p in group["params"]]
    progress = torch.zeros((), device=device)
    mean_loss = torch.zeros((), device=device)

    def differentiate() -> None:
        for optimiser in optimisers:
            optimiser.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda", cache_enabled=False):
            loss = loss_at(progress)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        mean_loss.lerp_(loss.detach().float(), 0.02)

    def rate(step: int) -> float:
        return min((step + 1) / 100, 1.0, 2 * (1 - step / steps))

    run = as_graph(differentiate) if device.type == "cuda" else differentiate
    schedules = [torch.optim.lr_scheduler.LambdaLR(optimiser, rate) for optimiser in optimisers]
    start = time.monotonic()
    for step in range(steps):
        progress.fill_(step / steps)
        run()
        for optimiser, schedule in zip(optimisers, schedules):
            optimiser.step()
            schedule.step()
        if (step + 1) % max(steps // 10, 1) == 0:
            print(f"{name} {step + 1}/{steps}: loss {mean_loss:.5f}, {time.monotonic() - start:.1f} s", flush=True)


def as_graph(work: Callable[[], None]) -> Callable[[], None]:
    """Captures `work` as a CUDA graph: models this small are bound by kernel launches."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            work()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        work()
    return graph.replay
