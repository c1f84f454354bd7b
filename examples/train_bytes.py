"""Trains a byte-level Mixture-of-Depths language model from scratch on a text file.

Run the same command again to resume, or run it under torchrun to share each batch among processes.
"""

import argparse
import math
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

import mod_mlir
from mod_mlir.torch import Module, RouterMetrics

HEAD_SIZE = 32
HELD_OUT = 0.1


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    half = HEAD_SIZE // 2
    return x * angles.cos() + torch.cat([-x[..., half:], x[..., :half]], -1) * angles.sin()


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm_1, self.norm_2, self.dropout = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5), nn.Dropout(dropout)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        q, k, v = (t.unflatten(2, (-1, HEAD_SIZE)).transpose(1, 2) for t in self.qkv(self.norm_1(x)).chunk(3, 2))
        y = nn.functional.scaled_dot_product_attention(rotate(q, angles), rotate(k, angles), v, is_causal=True)
        x = x + self.dropout(self.out(y.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(nn.functional.gelu(self.up(self.norm_2(x)), approximate="tanh")))


class ByteModel(nn.Module):  # type: ignore[misc]
    """An ordinary dense transformer. The compiler adds the routing."""

    def __init__(self, layers: int, width: int, dropout: float) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(256, width), nn.RMSNorm(width, 1e-5)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(layers))
        nn.init.normal_(self.embedding.weight, std=0.05)
        frequencies = 1000 ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        self.register_buffer("frequencies", frequencies.repeat(2), persistent=False)

    def forward(self, input_ids: Tensor) -> dict[str, Tensor]:
        x = self.embedding(input_ids)
        angles = torch.arange(input_ids.shape[1], device=x.device)[:, None] * self.frequencies
        for block in self.blocks:
            x = block(x, angles)
        return {"logits": nn.functional.linear(self.norm(x), self.embedding.weight)}


def compute_loss(model: nn.Module, windows: Tensor) -> Tensor:
    logits = model(input_ids=windows[:, :-1])["logits"]
    return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def evaluate(module: Module, text: Tensor, args: argparse.Namespace) -> None:
    """Top-k sees the future, so it is the causal figure that says how good the model is."""
    windows = text.unfold(0, args.length + 1, args.length)
    module.eval()
    for select in ("topk", args.select):
        module.select, nats, metrics = select, 0.0, dict[str, RouterMetrics]()
        for batch in windows.split(args.batch):
            with torch.no_grad():
                nats += compute_loss(module, batch.to(args.device, torch.int64)).item() * len(batch)
            for block, counts in module.router_metrics().items():
                metrics[block] = metrics.get(block, RouterMetrics()) + counts
        print(f"Held-out text, select={select}: {nats / len(windows) / math.log(2):.3f} bits per byte")
        for block, counts in metrics.items():
            print(f"  block {block}, {args.select} against top-k: {counts}")


def show_progress(step: int, steps: int, loss: float, seconds_per_step: float) -> None:
    """A bar on a terminal, and twenty lines in a log."""
    bar, left = "#" * (30 * step // steps), round((steps - step) * seconds_per_step)
    line = f"[{bar:30}] {step}/{steps}  {loss / math.log(2):.3f} bits per byte  {left // 60}:{left % 60:02} left"
    if sys.stderr.isatty():
        print(f"\r{line}\x1b[K", end="\n" if step == steps else "", file=sys.stderr)
    elif 20 * step // steps > 20 * (step - 1) // steps:
        print(line, file=sys.stderr)


def save_checkpoint(state: dict[str, Any], path: Path) -> None:
    """A run that is killed meanwhile leaves the last one whole."""
    with path.with_suffix(".partial").open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    path.with_suffix(".partial").replace(path)


def train(text: Tensor, args: argparse.Namespace, rank: int, processes: int) -> Module:
    settings = {name: value for name, value in vars(args).items() if name not in ("text", "folder", "device", "every")}
    path = args.folder / "checkpoint.pt"
    checkpoint = torch.load(path, map_location="cpu") if path.exists() else None
    if checkpoint and checkpoint["settings"] != settings:
        sys.exit(f"error: {path} is of a run with other settings: {checkpoint['settings']}")

    torch.manual_seed(args.seed)
    dense = ByteModel(args.layers, args.width, args.dropout)
    routing = {"preset": "paper", "capacity": args.capacity, "select": args.select, "seed": args.seed}
    example = torch.zeros(2, 8, dtype=torch.int64)
    module = Module.from_torch(dense, example, routing=routing, select="topk")
    module.to(args.device)
    groups = [
        {"params": [each for each in module.parameters() if each.ndim == 2], "weight_decay": 0.1},
        {"params": [each for each in module.parameters() if each.ndim != 2], "weight_decay": 0},
    ]
    optimizer, first = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True), 0
    if checkpoint:
        module.load_state_dict(checkpoint["module"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        first = checkpoint["step"]
        print(f"Resuming after step {first}", file=sys.stderr)
    model = nn.parallel.DistributedDataParallel(module) if processes > 1 else module

    windows, began = text.unfold(0, args.length + 1, 1), time.perf_counter()
    for step in range(first + 1, args.steps + 1):
        # The step's number decides its batch, dropout and rate, so a checkpoint needs no other state.
        random = np.random.default_rng([args.seed, step])
        starts = random.integers(len(windows), size=args.batch)[rank::processes]
        torch.manual_seed(int(random.integers(2**32)) + rank)
        for group in optimizer.param_groups:
            group["lr"] = args.rate * min(20 * step / args.steps, 1, 2 * (1 - (step - 1) / args.steps))

        loss = compute_loss(model, windows[starts].to(args.device, torch.int64))
        (loss + args.router_weight * module.router_loss()).backward()
        nn.utils.clip_grad_norm_(module.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()

        if rank == 0:
            if step % args.every == 0 or step == args.steps:
                state = {"module": module.state_dict(), "optimizer": optimizer.state_dict()}
                save_checkpoint(state | {"step": step, "settings": settings}, path)
            show_progress(step, args.steps, loss.item(), (time.perf_counter() - began) / (step - first))
    return module


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    def count(text: str) -> int:
        if int(text) < 1:
            raise ValueError
        return int(text)

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("text", type=Path, help="its last tenth is held out")
    add("folder", type=Path, help="for checkpoint.pt and the result, model.onnx")
    add("--layers", type=count, default=4, help="every other one is routed")
    add("--width", type=count, default=128, help=f"a multiple of {HEAD_SIZE}")
    add("--capacity", default="0.125", help="the share of bytes that a routed block takes")
    add("--select", choices=["threshold", "predictor"], default="threshold", help="the result's causal rule")
    add("--router-weight", type=float, default=0.1, help="of the routers' loss")
    add("--dropout", type=float, default=0.0, help="after each sublayer")
    add("--steps", type=count, default=1200, help="of the optimiser")
    add("--batch", type=count, default=16, help="sequences in a step, over all processes")
    add("--length", type=count, default=256, help="bytes in a sequence")
    add("--rate", type=float, default=4e-3, help="the highest learning rate")
    add("--seed", type=int, default=0, help="of the weights, the batches and dropout")
    add("--every", type=count, default=100, help="steps between checkpoints")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="each process takes its own GPU")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> None:
    args, rank, processes = parse(arguments), int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
    if args.width % HEAD_SIZE:
        sys.exit(f"error: expected --width to be a multiple of {HEAD_SIZE}, got {args.width}")
    if args.batch % processes:
        sys.exit(f"error: {processes} processes cannot share a --batch of {args.batch}")
    text = torch.from_numpy(np.fromfile(args.text, np.uint8))
    held_out = int(len(text) * HELD_OUT)
    if held_out <= args.length:
        sys.exit(f"error: {args.text} is too short: a tenth of it should be more than {args.length} bytes")
    args.folder.mkdir(parents=True, exist_ok=True)
    if args.device == "cuda":
        torch.cuda.set_device(int(os.getenv("LOCAL_RANK", "0")))
    if processes > 1:
        distributed.init_process_group("nccl" if args.device == "cuda" else "gloo")
    module = train(text[:-held_out], args, rank, processes)
    if processes > 1:
        distributed.destroy_process_group()
    if rank == 0:
        module.save(args.folder / "model.onnx")
        evaluate(module, text[-held_out:], args)


if __name__ == "__main__":
    try:
        main()
    except (mod_mlir.Error, OSError) as error:
        sys.exit(f"error: {str(error).removeprefix('error: ')}")
